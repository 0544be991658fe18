"""Graphs with the partition that each must get. Every back end runs all of them."""

from dataclasses import dataclass

import numpy as np
from tvm import relax
from tvm.relax import op

from .graphs import let, module

mm, nn = op.matmul, op.nn
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


@dataclass(frozen=True)
class Case:
    """`left` are the operators that stay with TVM; `sizes` bind the symbols, once for each run."""

    body: object
    shapes: tuple
    dtype: str = "float16"
    regions: tuple = ("cutlass.matmul",)
    left: tuple = ()
    sizes: tuple = ({},)
    tolerance: float | None = None

    def module(self):
        return module(self.body, *self.shapes, dtype=self.dtype)


def case(body, *shapes, **options):
    return Case(body, shapes, **options)


def t(x):
    rank = x.ty.ndim
    return op.permute_dims(x, [*range(rank - 2), rank - 1, rank - 2])


def const(value, dtype="float16"):
    return relax.const(np.array(value, dtype))


def product(a, w):
    return mm(a, w)


def linear(a, w):
    return mm(a, t(w))


def plus(a, w, c):
    return mm(a, w) + c


def after(function):
    return lambda a, w, b: function(let(linear(a, w) + b))


def erf_gelu(y, dtype="float16"):
    gate = op.erf(y / const(2**0.5, dtype)) + const(1, dtype)
    return y * gate * const(0.5, dtype)


def tanh_gelu(y):
    inner = (y + op.power(y, const(3)) * const(0.044715)) * const((2 / np.pi) ** 0.5)
    return y * const(0.5) * (op.tanh(inner) + const(1))


def swiglu(x, wg, wu):
    gate = let(op.astype(op.reshape(linear(op.reshape(x, [150, 96]), wg), [2, 75, 200]), "float32"))
    up = op.reshape(linear(op.reshape(x, [150, 96]), wu), [2, 75, 200])
    return op.astype(gate * op.sigmoid(gate), str(x.ty.dtype)) * up


def used_twice(function):
    return lambda a, w: function(let(mm(a, w)))


def shared_transpose(a, b, w):
    transposed = let(t(w))
    return mm(a, transposed), mm(b, transposed), transposed


def scaled_fp8(a, w, row, column):
    return op.astype(mm(a, t(w), out_dtype="float32") * row * column, "bfloat16")


def qkv(x, wq, wk, wv, bq, bk, bv):
    return tuple(op.permute_dims(linear(x, w) + b) for w, b in ((wq, bq), (wk, bk), (wv, bv)))


def grouped_heads(q, k):
    repeated = op.broadcast_to(
        op.expand_dims(op.permute_dims(k, [0, 2, 1, 3]), 2), [2, 3, 4, 40, 32]
    )
    return mm(op.permute_dims(q, [0, 2, 1, 3]), t(let(op.reshape(repeated, [2, 12, 40, 32]))))


def many_operators(a, w, row, full):
    y = let(linear(a, w))
    low = op.minimum(op.maximum(-y, row), op.exp(op.clip(y, -1.0, 0.5)))
    high = op.rsqrt(op.abs(y) + const(1)) - op.sqrt(op.square(full)) / (const(2) + op.tanh(y))
    return op.ewise_fma(low, op.sigmoid(y), high) + op.log(op.power(op.abs(full) + const(1), y))


def computed_mask(q, k, keep):
    penalty = (const(1) - op.astype(op.expand_dims(keep, [1, 2]), "float16")) * const(-4)
    return mm(q, t(k)) + penalty


LINEAR = ((150, 72), (200, 72), (200,))
ROWS = ({"n": 1}, {"n": 0}, {"n": 17}, {"n": 200}, {"n": 700}, {"n": 4500})
GATED, SHARED = ("cutlass.matmul_gated",), ("cutlass.matmul_shared_input",)

CASES = {
    # Ranks, batches and layouts
    "2d": case(product, (200, 136), (136, 264)),
    "2d_by_3d": case(product, (72, 40), (3, 40, 88)),
    "3d_by_2d": case(product, (3, 50, 40), (40, 88)),
    "4d": case(product, (2, 3, 130, 64), (2, 3, 64, 136)),
    "two_sided_broadcast": case(product, (2, 1, 4, 8), (1, 3, 8, 16)),
    "alternating_broadcast": case(product, (2, 1, 3, 1, 4, 8), (1, 2, 1, 3, 8, 16)),
    "matrix_by_vector": case(product, (4, 8), (8,)),
    "vector_by_batch": case(product, (8,), (3, 8, 16)),
    "vector_by_vector": case(product, (8,), (8,)),
    "outer_product": case(product, (24, 1), (1, 16)),
    "transposed_left": case(lambda a, w: mm(t(a), w), (136, 200), (136, 264)),
    "transposed_right": case(linear, (200, 136), (264, 136)),
    "transposed_both": case(lambda a, w: mm(t(a), t(w)), (3, 136, 200), (3, 264, 136)),
    "permute_is_no_transpose": case(
        lambda a, w: mm(a, op.permute_dims(w, [1, 0, 2])), (8, 8, 8), (8, 8, 8)
    ),
    "permute_with_no_unit_stride": case(
        lambda a, w: mm(a, op.permute_dims(w, [2, 0, 1])),
        (8, 8, 8),
        (8, 8, 8),
        left=("permute_dims",),
    ),
    "grouped_heads": case(grouped_heads, (2, 24, 12, 32), (2, 40, 3, 32)),
    "broadcast_weight": case(
        lambda a, w: mm(a, op.broadcast_to(t(w), [2, 72, 200])), (2, 75, 72), (200, 72)
    ),
    "small_m": case(linear, (5, 2048), (328, 2048)),
    # Alignment and limits
    "unaligned": case(plus, (3, 5), (5, 7), (7,)),
    "four_byte_aligned": case(plus, (70, 66), (66, 130), (70, 130)),
    "vocabulary": case(linear, (130, 64), (50257, 64)),
    "vocabulary_by_columns": case(product, (9, 64), (64, 50257)),
    "huge_batch": case(product, (1000, 70, 2, 2), (70, 2, 2)),
    "huge_aligned_batch": case(product, (1000, 70, 2, 8), (70, 8, 8)),
    "no_rows": case(plus, (0, 8), (8, 16), (16,)),
    "no_batch": case(product, (0, 4, 8), (0, 8, 16)),
    "no_depth": case(plus, (4, 0), (0, 16), (16,)),
    # Types
    "bf16": case(after(nn.gelu), *LINEAR, dtype="bfloat16"),
    "fp32": case(
        lambda a, w, b, r: mm(a, w) + b + r,
        (100, 256),
        (256, 256),
        (256,),
        (100, 256),
        dtype="float32",
    ),
    "fp32_deep": case(linear, (40, 16384), (72, 16384), dtype="float32"),
    "fp32_unaligned": case(lambda a, w: mm(t(a), w), (37, 51), (37, 67), dtype="float32"),
    "fp32_gelu": case(after(lambda y: erf_gelu(y, "float32")), *LINEAR, dtype="float32"),
    "fp16_to_fp32": case(lambda a, w: mm(a, w, out_dtype="float32"), (150, 72), (72, 200)),
    "upcast_operands": case(
        lambda a, w: mm(op.astype(a, "float32"), op.astype(w, "float32")), (150, 72), (72, 200)
    ),
    "one_upcast_operand": case(
        lambda a, w: mm(op.astype(a, "float32"), w),
        (150, 72),
        (72, 200, "float32"),
        left=("astype",),
    ),
    "int8": case(lambda a, w: mm(a, t(w), out_dtype="int32"), (150, 400), (200, 400), dtype="int8"),
    "int8_by_columns": case(
        lambda a, w: mm(t(a), w, out_dtype="int32"), (131, 150), (131, 75), dtype="int8"
    ),
    "uint8_by_int8": case(
        lambda a, w, b: nn.relu(mm(a, t(w), out_dtype="int32") + b),
        (9, 400, "uint8"),
        (200, 400, "int8"),
        (200, "int32"),
    ),
    "uint8": case(lambda a, w: mm(a, w, out_dtype="int32"), (150, 400), (400, 208), dtype="uint8"),
    "int8_wraps": case(linear, (150, 400), (208, 400), dtype="int8"),
    "int8_dequantised": case(
        lambda a, w, s: op.astype(mm(a, t(w), out_dtype="int32"), "float32") * s,
        (150, 400, "int8"),
        (200, 400, "int8"),
        (200, "float32"),
    ),
    "fp8_row_scales": case(
        scaled_fp8, (150, 400, E4M3), (200, 400, E4M3), (150, 1), (1, 200), dtype="float32"
    ),
    "fp8_tensor_scales": case(
        scaled_fp8, (9, 4096, E5M2), (200, 4096, E4M3), (), (), dtype="float32"
    ),
    "fp8_by_columns": case(
        lambda a, w: mm(op.astype(a, "float16"), op.astype(w, "float16")),
        (70, 99, E4M3),
        (99, 75, E4M3),
    ),
    "fp8_output": case(after(lambda y: op.astype(y, E4M3)), (150, 72), (208, 72), (208,)),
    # Epilogues
    "row_vector_bias": case(plus, (4, 8), (8, 16), (1, 16)),
    "column_vector_bias": case(plus, (4, 8), (8, 16), (4, 1)),
    "scalar_bias": case(plus, (4, 8), (8, 16), ()),
    "full_bias": case(plus, (2, 4, 8), (2, 8, 16), (2, 4, 16)),
    "batch_bias": case(plus, (3, 50, 8), (8, 16), (3, 1, 16)),
    "position_bias": case(plus, (3, 50, 8), (8, 16), (50, 16)),
    "bias_that_enlarges": case(plus, (4, 8), (8, 16), (3, 4, 16), left=("add",)),
    "relu": case(after(nn.relu), *LINEAR),
    "gelu": case(after(nn.gelu), *LINEAR),
    "gelu_tanh": case(after(nn.gelu_tanh), *LINEAR),
    "silu": case(after(nn.silu), *LINEAR),
    "erf": case(after(op.erf), *LINEAR),
    "leaky_relu": case(after(nn.leakyrelu), *LINEAR),
    "spelled_erf_gelu": case(after(erf_gelu), *LINEAR),
    "spelled_tanh_gelu": case(after(tanh_gelu), *LINEAR),
    "residual_relu": case(
        lambda a, w, b, r: nn.relu(r + nn.silu(b + linear(a, w))), *LINEAR, (150, 200)
    ),
    "residual_multiply": case(lambda a, w, b, r: (linear(a, w) + b) * r, *LINEAR, (150, 200)),
    "many_operators": case(many_operators, (150, 72), (200, 72), (150, 1), (150, 200)),
    "mask": case(
        lambda a, w, keep: op.where(keep, op.reshape(mm(a, w), [2, 3, 40, 48]), const(-9)),
        (6, 40, 16),
        (6, 16, 48),
        (2, 1, 40, 48, "bool"),
    ),
    "computed_mask": case(computed_mask, (2, 3, 40, 16), (2, 3, 48, 16), (2, 48, "bool")),
    "comparison": case(used_twice(lambda y: op.where(y > const(0), y, y * y)), (70, 40), (40, 88)),
    "across_reshape": case(
        lambda a, w, b, r: nn.gelu(op.reshape(b + linear(a, w), [2, 75, 200])) + r,
        *LINEAR,
        (75, 200),
    ),
    "operand_within_a_row": case(
        lambda a, w, s: op.reshape(linear(a, w), [150, 25, 8]) * s,
        (150, 72),
        (200, 72),
        (8,),
        left=("multiply",),
    ),
    "transposed_residual": case(
        lambda a, w, r: linear(a, w) + t(r),
        (150, 72),
        (200, 72),
        (200, 150),
        left=("permute_dims",),
    ),
    "mixed_precision": case(
        lambda a, w, b: (
            op.astype(op.astype(mm(a, w, out_dtype="float32"), "float16"), "float32")
            + op.astype(b, "float32")
        ),
        (70, 40),
        (40, 88),
        (88,),
        tolerance=2e-3,
    ),
    "constant_weight": case(lambda a: mm(a, const(np.arange(128).reshape(8, 16) / 64)), (4, 8)),
    # Shared values
    "aliased_operands": case(lambda x: mm(x, x), (24, 24)),
    "result_added_to_itself": case(used_twice(lambda y: y + y), (4, 8), (8, 16)),
    "diamond": case(used_twice(lambda y: y + op.exp(y)), (4, 8), (8, 16)),
    "product_also_returned": case(
        used_twice(lambda y: (y, nn.relu(y))), (4, 8), (8, 16), left=("nn.relu",)
    ),
    "reduction_in_a_diamond": case(
        used_twice(lambda y: y - op.sum(y, [1], keepdims=True)),
        (4, 8),
        (8, 2),
        left=("sum", "subtract"),
    ),
    "transpose_used_twice": case(
        shared_transpose,
        (4, 8),
        (5, 8),
        (16, 8),
        regions=("cutlass.matmul",) * 2,
        left=("permute_dims",),
    ),
    "chain": case(
        lambda a, w, w2: mm(mm(a, w), w2), (4, 8), (8, 16), (16, 8), regions=("cutlass.matmul",) * 2
    ),
    "sum_of_products": case(
        lambda a, w, b, w2: mm(a, w) + mm(b, w2),
        (4, 8),
        (8, 16),
        (4, 24),
        (24, 16),
        regions=("cutlass.matmul",) * 2,
    ),
    # Several matmuls in one kernel
    "swiglu": case(swiglu, (2, 75, 96), (200, 96), (200, 96), dtype="bfloat16", regions=GATED),
    "geglu_by_columns": case(
        lambda x, wg, wu, b: nn.gelu(mm(x, wg) + b) * mm(x, wu),
        (7, 1024),
        (1024, 200),
        (1024, 200),
        (200,),
        regions=GATED,
    ),
    "qkv": case(
        qkv,
        (150, 72),
        (200, 72),
        (72, 72),
        (40, 72),
        (200,),
        (72,),
        (40,),
        regions=SHARED,
        left=("permute_dims",) * 3,
    ),
    "aligned_and_ragged_results": case(
        lambda x, w, w2: (linear(x, w), linear(x, w2)),
        (5000, 64),
        (512, 64),
        (509, 64),
        regions=SHARED,
    ),
    "sibling_that_needs_the_first": case(
        lambda x, w, w2: (y := let(linear(x, w) + x), linear(x, w2) + nn.softmax(y)),
        (24, 24),
        (24, 24),
        (24, 24),
        regions=("cutlass.matmul",) * 2,
        left=("nn.softmax",),
    ),
    # Symbolic sizes
    "symbolic_rows": case(after(nn.relu), ("n", 72), (200, 72), (200,), sizes=ROWS),
    "symbolic_depth": case(plus, (40, "n"), ("n", 88), (88,), sizes=ROWS),
    "symbolic_columns": case(plus, (40, 72), (72, "n"), ("n",), sizes=ROWS),
    "symbolic_multiple": case(
        lambda a, w, other: (mm(a, w), other), ("n*2", 8), (8, 16), ("n",), sizes=ROWS[:3]
    ),
    "symbolic_batch_and_rows": case(
        plus, ("b", "s", 72), (72, 200), ("s", 200), sizes=({"b": 3, "s": 50}, {"b": 1, "s": 1})
    ),
    "symbolic_scores": case(
        lambda q, k, mask: mm(q, t(k)) + mask,
        ("b", 3, "s", 32),
        ("b", 3, "s", 32),
        ("b", 1, 1, "s"),
        sizes=({"b": 2, "s": 37}, {"b": 1, "s": 128}),
    ),
}
