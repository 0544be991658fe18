"""Operators on integers that stand for real numbers."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from tvm.relax import op

from ....codegen.errors import Unsupported
from ...building import data_of, dtype_of, is_one, shape_of
from ...sizes import ceil_div, count, is_static
from ..site import Site
from ..table import Flag, Value, attributes_of, converts, microsoft
from ..values import FP8, constant, dtype_named
from .convolutions import average_pool, conv, global_pool
from .elementwise import ACTIVATIONS, cast
from .products import product, transposed
from .views import reshaped


def _spread(site: Site, factor: Any, x: Any, axis: int, block: int = 0) -> Any:
    """A scale or zero point, which is one for the tensor, for each slice or for each block."""
    if block and factor.ty.ndim:
        size = shape_of(x)[axis := site.axis(axis, x.ty.ndim)]
        blocks = [ceil_div(size, block) if at == axis else s for at, s in enumerate(shape_of(x))]
        if is_static(size) and 0 < block <= size:  # a view, so a kernel reads each factor once
            repeated = site.emit(op.repeat(site.fitted(factor, blocks), block, axis))
            return site.window(repeated, axis, 0, size)
        places = op.floor_divide(site.iota(size), site.typed(block, "int64"))
        return site.emit(op.take(site.fitted(factor, blocks), places, axis, mode="clip"))
    if is_one(count(shape_of(factor))):
        return site.reshape(factor, [])
    if factor.ty.ndim > 1:
        return site.stretched(factor, shape_of(x))
    return site.per_channel(factor, x, site.axis(axis, x.ty.ndim))


def _is_zero(origin: Any) -> bool:
    return origin is None or ((data := data_of(origin)) is not None and not data.any())


def _centred(site: Site, x: Any, origin: Any, axis: int, block: int = 0) -> Any:
    steps = site.typed(x, "float32" if dtype_of(x) in FP8 else "int32")
    if _is_zero(origin):
        return steps
    return site.emit(steps - _spread(site, site.like(origin, steps), x, axis, block))


def _in_nibbles(site: Site, x: Any, origin: Any, along: int) -> tuple[Any, Any]:
    """A constant matrix of 4 bits as two codes a byte along that axis, and their zero point."""
    if (data := data_of(x)) is None or data.dtype not in ("int8", "uint8") or not data.size:
        return x, origin
    offset = 8 if data.min() < 0 else 0
    if data.shape[along] % 2 or not -offset <= data.min() <= data.max() < 16 - offset:
        return x, origin
    codes = np.moveaxis(data + offset, along, 1).astype("uint8")
    unpacked = _unpacked(site, constant(codes[:, ::2] | codes[:, 1::2] << 4), len(codes), 4)
    zero = site.typed(offset, "int32")
    if not _is_zero(origin):
        zero = site.emit(site.typed(origin, "int32") + zero)
    return site.permute(unpacked, [1 - along, along]), zero


@converts("DequantizeLinear")
def _dequantise(
    site: Site, x: Any, scale: Any, origin: Any = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0,
) -> Any:  # fmt: skip
    if x.ty.ndim == 2 and block_size:
        x, origin = _in_nibbles(site, x, origin, site.axis(axis, 2))
    steps = site.typed(_centred(site, x, origin, axis, block_size), "float32")
    real = site.emit(steps * _spread(site, site.typed(scale, "float32"), x, axis, block_size))
    return site.typed(real, dtype_named(output_dtype) if output_dtype else dtype_of(scale))


def _rounded(site: Site, steps: Any, origin: Any, dtype: str) -> Any:
    limits = np.iinfo(dtype)
    steps = op.round(steps) if origin is None else op.round(steps) + site.typed(origin, "float32")
    return site.typed(site.clipped(steps, int(limits.min), int(limits.max)), dtype)


@converts("QuantizeLinear")
def _quantise(
    site: Site, x: Any, scale: Any, origin: Any = None, *, axis: int = 1, block_size: int = 0,
    output_dtype: int = 0, saturate: Flag = 1, precision: Literal[0, 1] = 0,
) -> Any:  # fmt: skip
    dtype = dtype_named(output_dtype or 2) if origin is None else dtype_of(origin)
    scale, origin = (
        None if given is None else _spread(site, site.typed(given, "float32"), x, axis, block_size)
        for given in (scale, origin)
    )
    steps = site.emit(site.typed(x, "float32") / scale)
    if dtype in FP8:
        return cast(site, steps if origin is None else site.emit(steps + origin), dtype, saturate)
    return _rounded(site, steps, origin, dtype)


@converts("DynamicQuantizeLinear")
def _quantise_by_range(site: Site, x: Any) -> Any:
    """A tensor of zeros has the scale 1."""
    zero, one, top = (site.like(number, x) for number in (0, 1, 255))
    low, high = site.emit(op.minimum(op.min(x), zero)), site.emit(op.maximum(op.max(x), zero))
    scale = site.emit(op.where(high > low, (high - low) / top, one))
    origin = _rounded(site, op.negative(low) / scale, None, "uint8")
    return _rounded(site, x / scale, origin, "uint8"), scale, origin


def _is_off_k(origin: Any, k_axis: int) -> bool:
    return origin is None or origin.ty.ndim < 2 or is_one(shape_of(origin)[k_axis])


@converts("MatMulInteger")
def _integer_product(site: Site, a: Any, b: Any, a_origin: Any = None, b_origin: Any = None) -> Any:
    """The zero points come off behind the product, so that tensor cores get the bytes."""
    if min(a.ty.ndim, b.ty.ndim) < 2 or not all(map(_is_off_k, (a_origin, b_origin), (-1, -2))):
        return product(site, _centred(site, a, a_origin, -2), _centred(site, b, b_origin, -1))
    sums = product(site, a, b, "int32")
    if not _is_zero(a_origin):
        columns = op.sum(site.typed(b, "int32"), -2, keepdims=True)
        sums = site.emit(sums - _spread(site, site.like(a_origin, sums), sums, -2) * columns)
    if not _is_zero(b_origin):
        rows = op.sum(_centred(site, a, a_origin, -2), -1, keepdims=True)
        sums = site.emit(sums - rows * _spread(site, site.like(b_origin, sums), sums, -1))
    return sums


@microsoft("MatMulInteger16")
def _product_of_16_bits(site: Site, a: Any, b: Any) -> Any:
    dtype = "uint32" if dtype_of(a) == dtype_of(b) == "uint16" else "int32"
    return product(site, site.typed(a, dtype), site.typed(b, dtype))


def _product_scale(site: Site, sums: Any, a_scale: Any, b_scale: Any) -> Any:
    rows, columns = (site.typed(scale, "float32") for scale in (a_scale, b_scale))
    return site.emit(_spread(site, rows, sums, -2) * _spread(site, columns, sums, -1))


def _requantised(site: Site, sums: Any, scale: Any, y_scale: Any, y_origin: Any) -> Any:
    y_scale, origin = (site.reshape(site.typed(v, "float32"), []) for v in (y_scale, y_origin))
    return _rounded(
        site, site.typed(sums, "float32") * (scale / y_scale), origin, dtype_of(y_origin)
    )


@converts("QLinearMatMul")
def _quantised_product(
    site: Site, a: Any, a_scale: Any, a_origin: Any, b: Any, b_scale: Any, b_origin: Any,
    y_scale: Any, y_origin: Any,
) -> Any:  # fmt: skip
    if dtype_of(y_origin) in FP8:
        raise Unsupported("it takes only integers")
    sums = _integer_product(site, a, b, a_origin, b_origin)
    return _requantised(site, sums, _product_scale(site, sums, a_scale, b_scale), y_scale, y_origin)


@microsoft("MatMulIntegerToFloat")
def _real_product(
    site: Site, a: Any, b: Any, a_scale: Any, b_scale: Any, a_origin: Any = None,
    b_origin: Any = None, bias: Any = None,
) -> Any:  # fmt: skip
    sums = _integer_product(site, a, b, a_origin, b_origin)
    real = site.emit(site.typed(sums, "float32") * _product_scale(site, sums, a_scale, b_scale))
    return site.like(real if bias is None else site.emit(real + site.like(bias, real)), a_scale)


@microsoft("DynamicQuantizeMatMul")
def _product_by_range(
    site: Site, a: Any, b: Any, scale: Any, origin: Any = None, bias: Any = None
) -> Any:
    steps, a_scale, a_origin = _quantise_by_range(site, a)
    return _real_product(site, steps, b, a_scale, scale, a_origin, origin, bias)


@microsoft("QGemm")
def _quantised_gemm(
    site: Site, a: Any, a_scale: Any, a_origin: Any, b: Any, b_scale: Any, b_origin: Any,
    c: Any = None, y_scale: Any = None, y_origin: Any = None, *, alpha: float = 1.0,
    transA: Flag = 0, transB: Flag = 0,
) -> Any:  # fmt: skip
    a, b = transposed(site, a, transA), transposed(site, b, transB)
    sums = _integer_product(site, a, b, a_origin, b_origin)
    sums = sums if c is None else site.emit(sums + site.stretched(c, shape_of(sums)))
    scale = site.typed(alpha, "float32") * _product_scale(site, sums, a_scale, b_scale)
    if y_scale is None:
        return site.typed(sums, "float32") * scale
    return _requantised(site, sums, scale, y_scale, y_origin)


@converts("ConvInteger")
@attributes_of(conv)
def _integer_conv(
    site: Site, x: Any, w: Any, x_origin: Any = None, w_origin: Any = None, **window: Any
) -> Any:
    return conv(site, _centred(site, x, x_origin, 1), _centred(site, w, w_origin, 0), **window)


@converts("QLinearConv")
@attributes_of(conv)
def _quantised_conv(
    site: Site, x: Any, x_scale: Any, x_origin: Any, w: Any, w_scale: Any, w_origin: Any,
    y_scale: Any, y_origin: Any, bias: Any = None, **window: Any,
) -> Any:  # fmt: skip
    sums = _integer_conv(site, x, w, x_origin, w_origin, **window)
    sums = sums if bias is None else site.emit(sums + site.per_channel(bias, sums))
    scale = site.reshape(x_scale, []) * _spread(site, w_scale, sums, 1)
    return _requantised(site, sums, scale, y_scale, y_origin)


def _as(site: Site, real: Any, scale: Any, origin: Any, x: Any) -> Any:
    """A real result in the integer type of `x`."""
    return _quantise(site, site.emit(real), scale, site.like(0, x) if origin is None else origin)


def _quantised_binary(
    build: Callable[..., Any], site: Site, a: Any, a_scale: Any, a_origin: Any = None,
    b: Any = None, b_scale: Any = None, b_origin: Any = None, y_scale: Any = None,
    y_origin: Any = None,
) -> Any:  # fmt: skip
    reals = _dequantise(site, a, a_scale, a_origin), _dequantise(site, b, b_scale, b_origin)
    return _as(site, build(*site.agreeing(*reals)), y_scale, y_origin, a)


microsoft("QLinearAdd")(functools.partial(_quantised_binary, op.add))
microsoft("QLinearMul")(functools.partial(_quantised_binary, op.multiply))


def _quantised_form(name: str, real: Callable[..., Any]) -> None:
    @microsoft(f"QLinear{name}")
    @attributes_of(real)
    def convert(
        site: Site, x: Any, scale: Any, origin: Any = None, y_scale: Any = None,
        y_origin: Any = None, *, channels_last: Literal[0] = 0, **attrs: Any,
    ) -> Any:  # fmt: skip
        return _as(
            site, real(site, _dequantise(site, x, scale, origin), **attrs), y_scale, y_origin, x
        )


_quantised_form("Sigmoid", ACTIVATIONS["Sigmoid"])
_quantised_form("LeakyRelu", ACTIVATIONS["LeakyRelu"])
_quantised_form("AveragePool", average_pool)
_quantised_form("GlobalAveragePool", functools.partial(global_pool, "Mean"))


@microsoft("QLinearConcat")
def _quantised_concat(site: Site, y_scale: Any, y_origin: Any, *parts: Any, axis: int) -> Any:
    reals = [_dequantise(site, *parts[at : at + 3]) for at in range(0, len(parts), 3)]
    return _quantise(site, site.joined(reals, axis), y_scale, y_origin)


def _unpacked(site: Site, packed: Any, rows: int, bits: int) -> Any:
    """Each row's numbers, of which the first is in the lowest bits of a byte."""
    data = site.reshape(packed, [rows, count(shape_of(packed)) // rows, 1])
    shifted = op.right_shift(data, constant(range(0, 8, bits), "uint8"))
    numbers = site.emit(op.bitwise_and(shifted, constant((1 << bits) - 1, "uint8")))
    return reshaped(site, numbers, [rows, -1])


@microsoft("MatMulNBits")
def _product_with_packed_weights(
    site: Site, a: Any, b: Any, scales: Any, origins: Any = None, groups: Value = None,
    bias: Any = None, *, K: int, N: int, block_size: int, bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
) -> Any:  # fmt: skip
    """`accuracy_level` only allows fewer bits than are used here."""
    site.check(groups is None, "its input g_idx is not supported")
    blocks = ceil_div(K, block_size)
    scales = site.typed(reshaped(site, scales, [N, blocks, 1]), "float32")
    if origins is None:
        origins = site.filled([N, blocks], 1 << (bits - 1), "float32")
    elif dtype_of(origins) == "uint8":
        origins = site.window(_unpacked(site, origins, N, bits), 1, 0, blocks)
    origins = site.typed(reshaped(site, origins, [N, blocks, 1]), "float32")
    steps = reshaped(site, _unpacked(site, b, N, bits), [N, blocks, block_size])
    weights = site.like(site.emit((site.typed(steps, "float32") - origins) * scales), a)
    weights = site.window(site.reshape(weights, [N, blocks * block_size]), 1, 0, K)
    result = product(site, a, transposed(site, weights))
    return result if bias is None else result + site.fitted(bias, [N])
