"""Which initialisers are weights, and that a build reads none of those."""

import ml_dtypes
import numpy as np
import pytest

import byoc
from byoc.runner import Runner
from byoc.weights.table import Table
from tests.support.devices import both_targets

onnx = pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from tests.support.onnx_nodes import onnxruntime_results, parsed  # noqa: E402

MASK = np.triu(np.full((16, 16), -np.inf, "float32"), 1)
SQUARE = (16, 16), "float32"
# The body, the shape and type of each weight, and the structure.
CASES = {
    "one number": (
        "a = MatMul(x, w)  b = Add(a, bias)  c = Tanh(b)  y = PRelu(c, slope)",
        {"w": ((16, 1), "float32"), "bias": ((1,), "float32"), "slope": ((), "float32")},
        {},
    ),
    "small tensors that would fold": (
        "a = Mul(u, v)  b = Transpose(a)  c = Div(x, t)  y = Add(c, b)",
        {"u": ((16, 1), "float32"), "v": ((1, 1), "float32"), "t": ((), "float32")},
        {},
    ),
    "a norm and a mask": (
        """s = Pow(x, two)  m = ReduceMean(s, last)  e = Add(m, eps)  r = Sqrt(e)  n = Div(x, r)
        p = MatMul(n, w)  q = Add(p, mask)  y = Softmax(q)""",
        {"w": SQUARE},
        {"two": np.float32(2), "last": np.array([-1]), "eps": np.float32([1e-5]), "mask": MASK},
    ),
    "settings": (
        "a = Add(x, w)  s = Concat<axis = 0>(one, two)  b = Resize(a, , s)  y = Clip(b, low)",
        {"w": SQUARE},
        {"one": np.float32([1]), "two": np.float32([2]), "low": np.float32(0.5)},
    ),
    "zero points": (
        """a = DequantizeLinear(w, scale, zero)  b = DequantizeLinear(bias, scale)
        y = Gemm(x, a, b)""",
        {
            "w": ((16, 16), "int8"), "scale": ((), "float32"), "zero": ((), "int8"),
            "bias": ((16,), "int32"),
        },
        {},
    ),
    "four bits": (
        """a = DequantizeLinear<axis = 0, block_size = 8>(w, scales)  b = MatMul(x, a)
        c = DequantizeLinear(odd, scale)  y = Add(b, c)""",
        {
            "w": ((16, 16), ml_dtypes.int4), "scales": ((2, 16), "float32"),
            "odd": ((3, 1, 1), ml_dtypes.uint4), "scale": ((), "float32"),
        },
        {},
    ),
    "in branches": (
        """s = ReduceMax<keepdims = 0>(x)  c = Greater(s, t)  y = If(c) <
            then_branch = a () => (p) { m = MatMul(x, inner)  p = Add(m, w) },
            else_branch = b () => (q) { q = Neg(w) }>""",
        {"w": SQUARE, "t": ((), "float32"), "inner": SQUARE},
        {},
    ),
}  # fmt: skip


def model_of(name, rng=None):
    """Without a generator, each weight is zero."""
    body, weights, structure = CASES[name]
    model = parsed("(float[16, 16] x) => (y)", body)
    for key, (shape, dtype) in weights.items():
        values = rng.uniform(0.1, 1, shape) if rng else np.zeros(shape)
        values = values if dtype == "float32" else (values * 15).astype("int8") - 7
        graph = model.graph.node[-1].attribute[0].g if key == "inner" else model.graph
        graph.initializer.append(onnx.numpy_helper.from_array(np.array(values).astype(dtype), key))
    for key, values in structure.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(values), key))
    return model


@both_targets
@pytest.mark.parametrize("name", CASES)
def test_a_build_from_zeros_takes_other_weights(tmp_path, name, target):
    rng = np.random.default_rng(0)
    onnx.save(model_of(name), tmp_path / "zeros.onnx")
    onnx.save(other := model_of(name, rng), tmp_path / "other.onnx")
    mod = byoc.load(tmp_path / "zeros.onnx", weights_outside=True)
    table = Table.of(mod["main"])
    found = [{entry.names[0] for entry in entries} for entries in (table.weights, table.structure)]
    assert found == list(map(set, CASES[name][1:]))
    runner = Runner(byoc.compile(mod, target))
    byoc.save_weights(tmp_path / "other.onnx", tmp_path / "w.safetensors")
    runner.load_weights(tmp_path)
    x = rng.standard_normal((16, 16), "float32")
    ((wanted,),) = onnxruntime_results(other, [[x]])
    np.testing.assert_allclose(runner(x)[0], wanted, 1e-4, 1e-4)


def test_four_bits_stay_packed(tmp_path):
    onnx.save(model_of("four bits"), tmp_path / "m.onnx")
    report = byoc.explain(byoc.load(tmp_path / "m.onnx", weights_outside=True), target="sm_90a")
    assert report.regions[0].pattern == "cutlass.matmul_packed"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Neg(x)", "reads no named weight"),
        (
            """y = If(c) <then_branch = a () => (p) <float[2] w = {1, 2}> { p = Add(x, w) },
                else_branch = b () => (q) <float[2] w = {3, 4}> { q = Add(x, w) }>""",
            "w names tensors in several graphs",
        ),
    ],
)
def test_what_is_refused(tmp_path, body, cause):
    onnx.save(parsed("(float[2] x, bool c) => (y)", body), tmp_path / "m.onnx")
    with pytest.raises(byoc.ByocError, match=cause):
        byoc.load(tmp_path / "m.onnx", weights_outside=True)
