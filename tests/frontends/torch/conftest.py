import pytest


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch = pytest.importorskip("torch")
    torch._dynamo.reset()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False


@pytest.fixture
def builds(monkeypatch):
    """The partitioned modules that are built."""
    from byoc.compiler import pipeline
    from byoc.frontends.torch import machine

    made, make = [], pipeline.built
    monkeypatch.setattr(machine, "_machines", type(machine._machines)())
    monkeypatch.setattr(pipeline, "built", lambda p, *a: made.append(p.mod) or make(p, *a))
    return made


@pytest.fixture(autouse=True)
def from_cache(request, monkeypatch):
    """With --from-cache, what is stored is read back at once, and takes the place of the build."""
    if not request.config.getoption("--from-cache") or "build_cache" in request.fixturenames:
        return
    from byoc.frontends.torch import tracing
    from byoc.frontends.torch.stored import functional, plain, recipes
    from byoc.frontends.torch.traced import unless_shared

    request.getfixturevalue("build_cache")
    built, trace, originals = functional.built, tracing.trace, []

    def read_back(stored, options):
        with monkeypatch.context() as patch:
            patch.setattr(recipes, "announce", lambda *_, **__: None)
            return recipes.built_from(stored["recipe"], lambda: options)

    def built_and_read(module, weights, options, build):
        function, _, stored = built(module, weights, options, build)
        originals.append(function)  # whose machines later graphs share
        function = read_back(stored, options) if stored else function
        return function, function.summary, stored

    def traced_and_read(module, examples, weights, options):
        traced = trace(module, examples, weights, options)
        if (stored := traced.stored) and stored["inputs"] == len(examples):
            function = plain.wrapped(read_back(stored, options), stored)
            traced.function = unless_shared(function, module, stored["changed"], lambda: options)
        return traced

    monkeypatch.setattr(functional, "built", built_and_read)
    monkeypatch.setattr(tracing, "trace", traced_and_read)
