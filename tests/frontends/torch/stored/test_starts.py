"""A PyTorch model starts from the cache, and never from a build that is not its own."""

import json
import logging
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import byoc
from byoc.compiler import pipeline
from byoc.patterns import register_patterns, register_veto, scope
from tests.support.devices import both_devices
from tests.support.kernels import sine
from tests.support.pytorch import Function, assert_same, both_ways, built, compiled, randn, regions

torch = pytest.importorskip("torch")
F = torch.nn.functional
EVERYTHING = {"traced", "converted", "partitioned", "built"}
PROGRAM = """
import json, sys, torch, byoc

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv1d(8, 8, 3), torch.nn.BatchNorm1d(8)
        self.linear = torch.nn.Linear(16, 8)

    def forward(self, x):
        y = self.linear(torch.fft.fft(self.norm(self.conv(x)).relu()).real)
        return y.cumsum(-1) + torch.tensor([0.5] * 8, device=x.device)

def main(seed, device):
    torch.manual_seed(seed)
    torch.backends.cudnn.allow_tf32 = False
    model, x = Model().eval().to(device), torch.randn(2, 8, 18, device=device)
    with torch.no_grad():
        ways = [torch.compile(model, backend="byoc"), byoc.from_torch(model, x)]
        for way in ways:
            torch.testing.assert_close(way(x), model(x), rtol=1e-4, atol=1e-4)
        heavy = ("byoc.compiler.pipeline", "byoc.frontends.torch.importer", "byoc.patterns", "tvm")
        imported = [name for name in heavy if name in sys.modules]
        reports = [byoc.explain(way, inputs=x).to_json() for way in ways]
        torch.testing.assert_close(byoc.from_torch(model.norm, x)(x), model.norm(x))
        try:
            assert byoc.bench(ways[1], x).kernels
        except byoc.ByocError as error:
            assert device == "cpu" and "on a GPU" in str(error)
    return imported, reports

if __name__ == "__main__":
    print(json.dumps(main(1, sys.argv[1])))
"""


@pytest.fixture(autouse=True)
def start(build_cache, monkeypatch):
    """Forgets what a new process would not know, and gives the steps taken from then on."""
    from byoc.frontends.torch import importer, machine, tracing

    steps = Counter()
    for name, owner, function in (
        ("traced", tracing, "trace"),
        ("converted", importer.Importer, "add"),
        ("partitioned", pipeline, "partitioned"),
        ("built", pipeline, "built"),
    ):
        step = getattr(owner, function)

        def counted(*args, step=step, name=name):
            steps[name] += 1
            return step(*args)

        monkeypatch.setattr(owner, function, counted)

    def anew():
        torch._dynamo.reset()
        monkeypatch.setattr(machine, "_machines", type(machine._machines)())
        steps.clear()
        return steps.keys()

    with torch.no_grad():
        yield anew


def check(way, function, *inputs, **options):
    model = built(way, function, *inputs, **options)
    assert_same(got := model(*inputs), wanted := function(*inputs))
    assert got.stride() == wanted.stride()
    return model


@both_devices
def test_a_second_process_with_other_weights_imports_no_compiler(device, tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    with torch.enable_grad():
        _, reports = runpy.run_path(str(program))["main"](0, device)
    root = Path(byoc.__file__).parents[1]
    command = [sys.executable, "-c", PROGRAM, device]
    second = subprocess.run(command, cwd=root, stdout=subprocess.PIPE, check=True, timeout=600)
    assert json.loads(second.stdout) == [[], reports]


def test_storing_and_loading_constants_prints_nothing(start, capfd):
    def function(x):
        return x.double().cumsum(0).argmax(0)

    for wanted in (EVERYTHING, set()):
        steps = start()
        check(compiled, function, randn(5, 2))
        assert set(steps) == wanted
    assert capfd.readouterr() == ("", "")


@both_ways
@both_devices
def test_a_start_takes_no_step_and_logs_the_same(way, device, start, caplog):
    def function(x, w):
        return torch.fft.fft(x @ w).abs().T * 2

    caplog.set_level(logging.INFO, "byoc")
    said = []
    for wanted in (EVERYTHING, set()):
        steps = start()
        caplog.clear()
        check(way, function, randn(5, 8, device=device), randn(8, 8, device=device))
        assert steps == wanted
        said.append([record.getMessage() for record in caplog.records if record.name == "byoc"])
    assert said[0] == said[1] != []


@both_ways
def test_constants_that_are_folded_count(way, start):
    def model(number, table):
        return lambda x: x * number + torch.tensor(table).cumsum(0)

    cases = [(2, [1.0, 2.0]), (2, [1.0, 3.0]), (0.0, [1.0, 2.0]), (2, [1.0, 2.0])]
    for case, wanted in zip(cases, [EVERYTHING] * 3 + [set()], strict=True):
        steps = start()
        check(way, model(*case), randn(3, 2))
        assert steps == wanted


def test_types_layouts_and_modes_count(start):
    def function(x, n):
        return F.linear(x, x) + n / 3

    x, n = randn(4, 4), torch.arange(4)
    for inputs in ((x, n), (x.T, n), (x.double(), n), (x[:1], n)):
        start()
        check("compile", function, *inputs)
    start()
    with torch.autocast("cpu"):
        check("compile", lambda x, n: F.linear(x, x) + n / 3, x, n)
    start()
    torch.set_default_dtype(torch.float64)
    try:
        check("compile", function, x, n)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_patch_of_pytorch_is_seen(start, monkeypatch):
    for _ in range(2):
        start()
        check("compile", lambda x: F.softmin(x, -1), randn(3, 4))
        monkeypatch.setattr(torch.Tensor, "softmax", lambda x, dim, **_: x.cumsum(dim))


def opened(way, function, x):
    if way == "compile":
        return compiled(function, dynamic=True)
    return byoc.from_torch(Function(function), x, dynamic_shapes=[({0: torch.export.Dim.AUTO},)])


@both_ways
@pytest.mark.parametrize("is_plain", [True, False])
def test_what_a_converter_assumed_of_a_size_is_still_checked(way, is_plain, start, monkeypatch):
    from byoc.frontends.torch import decompositions

    def halved_or_not(x, *_):
        # Wrong on purpose, so that the results show which build ran.
        return x / 2 if x.shape[0] > 6 else x * 1

    def function(x):
        return torch.ops.aten.logit(x), x + 1 if is_plain else x[None]

    def results(*sizes):
        steps = start()
        model = opened(way, function, torch.ones(sizes[0]))
        return [model(torch.ones(size))[0][0].item() for size in sizes], set(steps)

    monkeypatch.setitem(decompositions._OURS, torch.ops.aten.logit.default, halved_or_not)
    warm = set() if is_plain else {"traced"}
    assert results(8) == ([0.5], EVERYTHING)
    assert results(9, 7) == ([0.5, 0.5], warm)
    assert results(9, 6) == ([0.5, 1], EVERYTHING)
    assert results(3, 12, 5) == ([1, 0.5, 1], warm)


def test_open_sizes_and_floats_start_from_the_cache(start):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8), torch.nn.Flatten(0))
    for rows, wanted in ((3, EVERYTHING), (5, set())):
        steps = start()
        fast = compiled(lambda x: model(x).sort()[0][: x.shape[0] * 2], dynamic=True)
        for x in (randn(rows, 8), randn(rows + 4, 8)):
            assert_same(fast(x), model(x).sort()[0][: len(x) * 2])
        assert steps == wanted


@both_ways
@both_devices
def test_an_input_is_changed_in_place(way, device, start):
    def function(cache, x):
        cache.add_(x)
        return cache @ x.T

    for wanted in (EVERYTHING, set()):
        steps, x = start(), randn(4, 8, device=device)
        model = built(way, function, cache := torch.zeros_like(x), x)
        assert_same((model(cache, x), cache), (x @ x.T, x))
        assert steps == wanted and cache._version > 0
    assert_same(model(cache, cache[:]), 4 * x @ x.T)


@both_devices
def test_gradients_and_views_are_traced_but_not_built_again(device, start):
    for wanted in (EVERYTHING, {"traced"}):
        steps, w = start(), randn(8, 8, device=device).requires_grad_()
        with torch.enable_grad():
            result, row = compiled(lambda w: ((w @ w).tanh().sum(), w[0]))(w)
            gradients = [torch.autograd.grad(r, w) for r in (result, (w @ w).tanh().sum())]
        assert_same(*gradients)
        assert row.data_ptr() == w.data_ptr() and steps == wanted


def test_a_custom_operator_may_change_between_processes(start):
    for factor, wanted in ((2, EVERYTHING), (2, {"traced"}), (3, EVERYTHING)):
        with torch.library._scoped_library("cached", "DEF") as library:
            library.define("scaled(Tensor x) -> Tensor")
            library.impl("scaled", lambda x, by=factor: x * by, "CompositeImplicitAutograd")
            steps = start()
            check("compile", lambda x: torch.ops.cached.scaled(x) + 1, randn(4))
            assert steps == wanted


def test_branches_start_from_the_cache(start):
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: x @ x, lambda x: x.sin(), (x,))

    for wanted in (EVERYTHING, set()):
        steps, model = start(), compiled(function)
        for x in (torch.ones(4, 4), -torch.ones(4, 4)):
            assert_same(model(x), x @ x if x.sum() > 0 else x.sin())
        assert steps == wanted


def test_users_entries_and_vetoes_count(start):
    inputs = randn(5, 16), randn(16, 8)
    for unwanted, wanted, found in (
        ("conv", EVERYTHING, ["mine.sine", "cutlass.matmul"]),
        ("matmul", EVERYTHING, ["mine.sine"]),
        ("conv", set(), ["mine.sine", "cutlass.matmul"]),
    ):
        with scope():
            register_patterns([sine()])
            register_veto(lambda region, name=unwanted: name in region.operators)
            steps = start()
            model = check("from_torch", lambda x, w: torch.sin(x @ w), *inputs)
        assert steps == wanted and regions(model, *inputs) == found


def test_a_veto_that_keeps_count_is_always_asked(start):
    for _ in range(2):
        with scope():
            seen = []
            register_veto(lambda region, seen=seen: seen.append(region.name))
            start()
            check("compile", lambda x: x @ x, randn(4, 4))
        assert "cutlass.matmul" in seen


def test_any_damaged_file_only_costs_time(start, build_cache):
    def run():
        steps = start()
        check("from_torch", lambda x: x @ x + 1, randn(4, 4))
        return set(steps)

    run()
    files = list(build_cache.iterdir())
    assert len(files) == 5
    for file in files:
        file.write_bytes(file.read_bytes()[:-9])
        run()
    assert run() == set()


@both_ways
@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
def test_cuda_graphs_and_timings_come_from_the_cache(way, device, start):
    def function(x, w):
        return torch.fft.fft((x @ w).cumsum(0)).abs() @ w

    x, w, kernels = randn(48, 32, device=device), randn(32, 32, device=device) / 6, []
    for wanted in (EVERYTHING, set()):
        steps, model = start(), built(way, function, x, w, cuda_graph=True)
        for factor in range(4):
            assert_same(model(x * factor, w), function(x * factor, w), atol=1e-2)
        assert steps == wanted
        kernels.append(sorted((row.kernel, row.calls) for row in byoc.bench(model, (x, w)).kernels))
    assert kernels[0] == kernels[1] != []


@both_devices
def test_frozen_weights_are_this_models_own(device, start):
    x = randn(2, 8, 6, 6, device=device)
    for wanted in (EVERYTHING, set()):
        layers = torch.nn.Conv2d(8, 8, 3), torch.nn.BatchNorm2d(8)
        steps, model = start(), torch.nn.Sequential(*layers).eval().to(device)
        fast = byoc.from_torch(model, x, frozen_weights=True)
        assert_same(fast(x), model(x))
        layers[1].weight.mul_(3)
        fast.refresh_weights()
        assert_same(fast(x), model(x))
        assert steps == wanted


def test_a_replayed_run_keeps_its_settings(start, monkeypatch):
    from byoc.frontends.torch import replay, wiring

    seen = []
    monkeypatch.setattr(wiring, "_graph_device", lambda _: torch.device("cpu"))
    monkeypatch.setattr(
        replay.Replayed,
        "__call__",
        lambda self, *a: seen.append(self.settings) or self.function(*a),
    )
    model = torch.nn.Linear(8, 8)
    for wanted in (EVERYTHING, set()):
        steps = start()
        check("compile", lambda x: model(x).sort()[0] + 1, randn(2, 8), cuda_graph=True)
        assert steps == wanted
    assert seen[0] == seen[1] and len(seen[0][0]) == 2
