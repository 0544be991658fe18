"""Weights as onnxruntime's quantisers write them stay packed, and give its results."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import byoc
from byoc.codegen.gemm.packed.spec import PackedSpec
from byoc.codegen.gemm.spec import GemmSpec
from byoc.compiler import pipeline
from byoc.compiler.options import Options
from tests.support.onnx_nodes import check, parsed

N, K, BLOCK = 21, 160, 32
RNG = np.random.default_rng(0)


def model_of(body, **weights):
    model = parsed(f"(float[m, {K}] x) => (float[m, {N}] y)", body)
    for name, array in weights.items():
        is_array = isinstance(array, np.ndarray | np.generic)
        tensor = numpy_helper.from_array(array) if is_array else array
        tensor.name = name
        model.graph.initializer.append(tensor)
    return model


def checked_specs(model, tmp_path, tolerance=1e-4):
    check(model, [[RNG.standard_normal((m, K), "float32")] for m in (1, 40)], tolerance=tolerance)
    onnx.save(model, tmp_path / "model.onnx")
    return list(pipeline.partitioned(tmp_path / "model.onnx", Options()).specs().values())


def bits_of(spec):
    return 8 * sum(spec.tensors[tensor].byte_count() for tensor in spec.packed) / (N * K)


def scales(*shape):
    return RNG.uniform(0.01, 0.02, shape).astype("float32")


def integers(kind, low, high, *shape):
    return helper.make_tensor("", kind, shape, RNG.integers(low, high, shape).ravel().tolist())


@pytest.mark.parametrize(("bits", "zeros"), [(4, False), (4, True), (8, True)])
def test_matmul_n_bits(bits, zeros, tmp_path):
    blocks = K // BLOCK
    weights = {"b": RNG.integers(0, 256, (N, blocks, BLOCK * bits // 8), "uint8")}
    weights["s"] = scales(N * blocks)
    if zeros:
        weights["z"] = RNG.integers(0, 256, N * -(-blocks * bits // 8), "uint8")
    sizes = f"<K = {K}, N = {N}, block_size = {BLOCK}, bits = {bits}>"
    model = model_of(f"y = ms.MatMulNBits {sizes} (x, {', '.join(weights)})", **weights)
    (spec,) = checked_specs(model, tmp_path)
    assert isinstance(spec, PackedSpec) and bits_of(spec) <= bits + 1.3


@pytest.mark.parametrize(
    ("kind", "low", "high", "block", "bits"),
    [
        (TensorProto.INT4, -8, 8, 32, 5.3),
        (TensorProto.UINT4, 0, 16, 48, 5.1),
        (TensorProto.INT8, -128, 128, 32, 9.3),
    ],
)
@pytest.mark.parametrize("zeros", [False, True])
def test_dequantize_linear_by_blocks(kind, low, high, block, bits, zeros, tmp_path):
    blocks = -(-K // block)
    weights = {"q": integers(kind, low, high, K, N), "s": scales(blocks, N)}
    weights |= {"z": integers(kind, low, high, blocks, N)} if zeros else {}
    body = f"w = DequantizeLinear <axis = 0, block_size = {block}> ({', '.join(weights)})"
    (spec,) = checked_specs(model_of(f"{body} y = MatMul (x, w)", **weights), tmp_path)
    assert isinstance(spec, PackedSpec) and bits_of(spec) <= bits


@pytest.mark.parametrize("zero", [np.int8(0), np.int8(-3), RNG.integers(-9, 9, N, "int8")])
def test_dynamic_quantisation_multiplies_bytes(zero, tmp_path):
    body = """a, scale, origin = DynamicQuantizeLinear (x)
        sums = MatMulInteger (a, q, origin, z)
        wide = Cast <to = 1> (sums)
        both = Mul (scale, s)
        y = Mul (wide, both)"""
    model = model_of(body, q=RNG.integers(-64, 64, (K, N), "int8"), z=zero, s=scales(N))
    (gemm,) = (spec for spec in checked_specs(model, tmp_path) if isinstance(spec, GemmSpec))
    assert (gemm.a_dtype, gemm.b_dtype) == ("uint8", "int8")
    assert not byoc.explain(tmp_path / "model.onnx").left_behind
