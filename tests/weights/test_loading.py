import lzma
import platform
from pathlib import Path

import numpy as np
import pytest
import tvm
from safetensors.numpy import save_file
from tvm import relax
from tvm.relax import op

import byoc
from byoc.compiler import pipeline, signature
from byoc.compiler.options import Options
from byoc.patterns.graph.nodes import Graph
from byoc.runner import Runner
from byoc.weights import stored
from byoc.weights.table import Entry, Table
from tests.support.devices import both_targets
from tests.support.graphs import let, module

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from tests.support import outside

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return outside.saved(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def in_16_bits(model):
    return Runner(byoc.compile(byoc.load(model, dtype="float16", weights_outside=True), "cpu"))


@both_targets
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 4e-3)])
def test_one_build_takes_any_weights(model, tmp_path, monkeypatch, target, dtype, tolerance):
    monkeypatch.setattr(stored, "PIECE_BYTES", 1000)
    runner = Runner(byoc.compile(byoc.load(model, dtype=dtype, weights_outside=True), target))
    x, file = outside.X.astype(dtype), tmp_path / "w.safetensors"
    with pytest.raises(byoc.ByocError, match="call load_weights first"):
        runner(x)
    byoc.save_weights(model, file)
    runner.load_weights(file)
    outside.assert_result(runner(x)[0], outside.tensors(0), tolerance)
    # The structure may be absent, other tensors may be there, and a bias may be all but zero.
    other = outside.tensors(1) | {"bias": np.full(8, 1e-9, "float32")}
    save_file({k: v for k, v in other.items() if k != "rows"} | {"extra": x}, file)
    runner.load_weights(file)
    outside.assert_result(runner(x)[0], other, tolerance)
    assert [parameter.name for parameter in runner.parameters()] == ["x"]


@pytest.mark.parametrize("name", outside.FAULTS)
def test_a_tensor_that_does_not_fit_is_named(in_16_bits, tmp_path, name):
    save_file(outside.faulty(name), tmp_path / "w.safetensors")
    with pytest.raises(byoc.ByocError, match=outside.FAULTS[name][1]):
        in_16_bits.load_weights(tmp_path)


def test_names_with_a_prefix_get_a_hint(in_16_bits, tmp_path):
    save_file({f"model.{k}": v for k, v in outside.tensors(1).items()}, tmp_path / "w.safetensors")
    with pytest.raises(byoc.ByocError, match=r"w is missing; .*It has model\."):
        in_16_bits.load_weights(tmp_path)


def test_a_call_does_no_work_on_weights_and_each_step_holds_one(model):
    mod = byoc.load(model, dtype="float16", weights_outside=True)
    split = pipeline.prepared(pipeline.partitioned(mod, Options("sm_90a")))
    prepared = split["main_prepared"]
    assert {str(p.ty.dtype) for p in prepared.params if p.ty.ndim > 1} == {"float16"}
    graph = Graph(prepared.body)
    assert not any(
        arg.op == "constant" for node in graph.nodes for arg in node.leaves()
    ) and "astype" not in {node.op for node in graph.nodes}
    steps = Table.of(split["main"]).steps
    assert sorted(step.reads for step in steps) == [[at] for at in range(6)]


def test_steps_share_functions_and_constants_but_no_weight(tmp_path):
    def body(x, a, b, c, d):
        ramp = let(op.astype(op.arange(8), "float32"))
        return op.matmul(op.matmul(op.matmul(x, a * ramp), b * ramp), op.matmul(c, d))

    mod = module(body, *[(8, 8)] * 5, dtype="float32")
    mod["main"] = Table([Entry([name], "float32", [8, 8]) for name in "abcd"]).put_on(mod["main"])
    runner = Runner(byoc.compile(mod, "cpu", patterns=[]))
    first, second, _ = steps = runner.signature.table("main").steps
    assert [step.reads for step in steps] == [[0], [1], [2, 3]]
    assert first.function == second.function
    x, a, b, c, d = np.random.default_rng(0).random((5, 8, 8), "float32")
    save_file({"a": a, "b": b, "c": c, "d": d}, tmp_path / "w.safetensors")
    runner.load_weights(tmp_path)
    np.testing.assert_allclose(runner(x)[0], x @ (a * range(8)) @ (b * range(8)) @ c @ d, 1e-5)


def test_steps_that_differ_in_a_constant_or_a_region_are_not_shared(tmp_path):
    u, v, x, a, b, c, d, e, f = np.random.default_rng(0).random((9, 8, 8), "float32")

    def body(x, a, b, c, d, e, f):
        for w in (
            *(op.matmul(a, relax.const(u)), op.matmul(b, relax.const(v))),
            *(op.matmul(c, d), op.matmul(e, op.permute_dims(f))),
        ):
            x = op.matmul(x, w)
        return x

    mod = module(body, *[(8, 8)] * 7, dtype="float32")
    mod["main"] = Table([Entry([name], "float32", [8, 8]) for name in "abcdef"]).put_on(mod["main"])
    runner = Runner(byoc.compile(mod, "cpu"))
    assert len({step.function for step in runner.signature.table("main").steps} - {None}) == 4
    save_file(dict(zip("abcdef", (a, b, c, d, e, f), strict=True)), tmp_path / "w.safetensors")
    runner.load_weights(tmp_path)
    np.testing.assert_allclose(runner(x)[0], x @ a @ u @ b @ v @ c @ d @ e @ f.T, 1e-5)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the samples hold x86-64 code")
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_library_opens(tmp_path, version, monkeypatch):
    """Both compute `x @ exp(w)`. The first is a Relax module, whose `num_input` is 1."""
    library = tmp_path / "m.so"
    library.write_bytes(lzma.decompress((SAMPLES / f"format{version}.so.xz").read_bytes()))
    runner = Runner(tvm.runtime.load_module(str(library)))
    runner.load_weights(SAMPLES / "weights.safetensors")
    x, w = np.ones((2, 8), "float32"), np.arange(64).reshape(8, 8) / 64
    np.testing.assert_allclose(runner(x)[0], x @ np.exp(w), rtol=1e-5)
    monkeypatch.setattr(signature, "FORMAT_VERSION", version - 1)
    with pytest.raises(byoc.ByocError, match=f"has format {version}; update"):
        signature.read_signature(runner.vm)
