"""A model that is converted to float16 keeps in fp32 what would overflow or vanish."""

import numpy as np
import pytest

import byoc
from byoc.patterns.graph.nodes import Graph
from byoc.runner import Runner
from tests.support.devices import both_targets

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from tests.support.onnx_nodes import onnxruntime_results, parsed, saved

_CONSTANTS = {"tiny": 1e-10, "least": 1e-9, "million": 1e6, "two": 2, "one": 1, "hundred": 100}
CONSTANTS = ", ".join(
    [f"float {name} = {{{value:e}}}" for name, value in _CONSTANTS.items()]
    + ["int64[1] channels = {1}", "float[4] mixed = {1e-9, 1, 1, 1}"]
    + ["float[4] variances = {1e5, 2e5, 3e5, 1e-9}", "float[4] ones = {1, 1, 1, 1}"]
    + [f"float[4, 4] w = {{{', '.join(str(at / 16) for at in range(16))}}}"]
)
NORM = """mean = ReduceMean(x, channels)  d = Sub(x, mean)  s = Pow(d, two)
    v = ReduceMean(s, channels)  e = Add(v, tiny)  r = Sqrt(e)  n = Div(d, r)"""
# The body, and the magnitude of its input.
CASES = {
    "a norm over channels": (NORM + "  y = MatMul(n, w)", 500),
    "a norm of zeros": (NORM + "  y = Relu(n)", 0),
    "a length": ("y = ReduceL2(x, channels)", 400),
    "a product and its root": ("a = Abs(x)  b = Relu(x)  c = Mul(a, b)  y = Sqrt(c)", 1000),
    "a large divisor": ("y = Div(x, million)", 1000),
    "there and back": ("a = Mul(x, least)  b = Relu(a)  c = MatMul(b, w)  y = Div(c, least)", 1),
    "a factor that fits": ("a = Mul(x, hundred)  b = Transpose(a)  y = Div(b, hundred)", 5000),
    "a clamped sum": ("s = ReduceSum(x, channels)  c = Clip(s, least)  y = Div(x, c)", 0),
    "a floor for each channel": ("c = Max(x, mixed)  y = Div(x, c)", 0),
    "a long sum": ("a = Abs(x)  s = ReduceSum(a)  q = Div(a, s)  y = Mul(q, hundred)", 5000),
    "a softmax": ("e = Exp(x)  s = ReduceSum(e, channels)  q = Div(e, s)  y = MatMul(q, w)", 20),
    "weights by exp": ("e = Exp(x)  p = MatMul(e, w)  y = Log(p)", 20),
    "a log of small shares": ("p = Softmax(x)  y = Log(p)", 15),
    "near one": ("a = Add(x, one)  b = Log(a)  y = Mul(b, million)", 1e-3),
    "a scaled product": ("p = MatMul(x, x)  y = Div(p, million)", 1000),
    "a branch": (
        """s = ReduceMax<keepdims = 0>(x)  c = Greater(s, two)  y = If(c) <
            then_branch = a () => (p) { p = MatMul(x, w) },
            else_branch = b () => (q) { q = Neg(x) }>""",
        10,
    ),
    "a batch norm": ("y = BatchNormalization(x, ones, ones, ones, variances)", 100),
}


def input_and_result(signature, body, magnitude):
    x = (np.random.default_rng(0).standard_normal((2, 4, 4, 4)) * magnitude).astype("float16")
    ((wanted,),) = onnxruntime_results(parsed(signature, body), [[x.astype("float32")]])
    return x, wanted


@both_targets
@pytest.mark.parametrize("name", CASES)
def test_nothing_overflows_or_vanishes(tmp_path, name, target):
    body, magnitude = CASES[name]
    signature = f"(float[batch, 4, 4, 4] x) => (y) <{CONSTANTS}>"
    x, wanted = input_and_result(signature, body, magnitude)
    mod = byoc.load(saved(tmp_path, signature, body), dtype="float16")
    (got,) = Runner(byoc.compile(mod, target))(x)
    assert got.dtype == "float16" and np.isfinite(wanted).all()
    np.testing.assert_allclose(got, wanted, rtol=2e-3, atol=2e-3 * np.abs(wanted).max())


OUTSIDE = {
    "a floor for each channel": CASES["a floor for each channel"],
    "a large divisor": CASES["a large divisor"],
    "there and back": CASES["there and back"],
    "a branch": CASES["a branch"],
    "a batch norm": CASES["a batch norm"],
    "two scales": ("a = Mul(x, up)  b = Mul(a, up)  c = MatMul(b, w)  y = Div(c, million)", 100),
    "a tiny addend": ("a = Abs(x)  b = Add(a, mixed)  y = Div(a, b)", 0),
}


@both_targets
@pytest.mark.parametrize("name", OUTSIDE)
def test_nor_with_weights_that_come_from_a_file(tmp_path, name, target):
    body, magnitude = OUTSIDE[name]
    signature = f"(float[2, 4, 4, 4] x) => (y) <{CONSTANTS}, float[4] up = {{200, 9, 9, 9}}>"
    x, wanted = input_and_result(signature, body, magnitude)
    file = saved(tmp_path, signature, body)
    runner = Runner(byoc.compile(byoc.load(file, dtype="float16", weights_outside=True), target))
    byoc.save_weights(file, tmp_path / "w.safetensors")
    runner.load_weights(tmp_path / "w.safetensors")
    np.testing.assert_allclose(runner(x)[0], wanted, rtol=2e-3, atol=2e-3 * np.abs(wanted).max())


def test_products_run_in_16_bits(tmp_path):
    body = f"""{NORM}  q = MatMul(n, w)  g = Sigmoid(q)  k = Mul(q, g)
        a = Attention<is_causal = 1>(q, k, x)  y = MatMul(a, w)"""
    file = saved(tmp_path, f"(float[batch, 4, length, 4] x) => (y) <{CONSTANTS}>", body, opset=23)
    mod = byoc.load(file, dtype="float16")
    by_op = Graph(mod["main"].body).by_op
    products = by_op["matmul"] + by_op["nn.attention"]
    assert [arg.dtype for node in products for arg in node.args] == ["float16"] * 7
    assert "attention" in byoc.partition_for_cutlass(mod).script()
