"""Converters of products, convolutions, norms and pools, in their operands' own precision."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tvm import relax
from tvm.relax import op

from ....codegen.errors import Unsupported
from ...building import dtype_of, is_one, provable, shape_of
from .site import Call, Site, converts


@converts("matmul mm bmm mv dot")
def _matmul(site: Site, a: Any, b: Any) -> Any:
    if min(a.ty.ndim, b.ty.ndim) > 2:
        a, b = (site.conformed(x, [*site.shape[:-2], *shape_of(x)[-2:]]) for x in (a, b))
    return op.matmul(a, b)


@converts("_int_mm mm.dtype bmm.dtype")
def _widening_matmul(site: Site, a: Any, b: Any, *_dtype: Any) -> Any:
    return op.matmul(a, b, out_dtype=site.dtype)


@converts("linear")
def _linear(site: Site, x: Any, weight: Any, bias: Any = None) -> Any:
    product = op.matmul(x, op.permute_dims(weight))
    return product if bias is None else product + site.cast(bias)


@converts("addmm baddbmm addmv")
def _add_product(site: Site, bias: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    # A factor need not fit in 16 bits, and neither need the product before it is scaled.
    dtype = site.dtype if alpha == 1 and beta in (0, 1) else site.wide_dtype

    def scaled(value: Any, factor: Any) -> Any:
        value = site.typed(site.emit(value), dtype)
        return value if factor == 1 else value * site.typed(factor, dtype)

    # A factor of zero also drops a NaN.
    terms = [(op.matmul(a, b, out_dtype=dtype), alpha), (bias, beta)]
    first, *others = [scaled(*term) for term in terms if term[1] != 0] or [site.typed(0, dtype)]
    return site.broadcast(site.cast(site.emit(sum(others, first))), site.shape)


def _scales_rows_and_columns(call: Call, a: Any, b: Any, *scales: Any, **_: Any) -> None:
    along_k = [scale.shape[axis] for scale, axis in zip(scales, (1, 0), strict=False) if scale.ndim]
    if any(scale.dtype != torch.float32 or scale.ndim == 1 < len(scale) for scale in scales[:2]):
        raise Unsupported("its scales are not fp32 for a tensor, row or column")
    if "float8" in str(call.result.dtype) or not all(map(is_one, along_k)):
        raise Unsupported("it scales blocks, or its result")


@converts("_scaled_mm", _scales_rows_and_columns)
def _scaled_matmul(
    site: Site, a: Any, b: Any, rows: Any, columns: Any, bias: Any = None, *_: Any
) -> Any:
    result = op.matmul(a, b, out_dtype="float32") * rows * columns
    return site.cast(site.emit(result if bias is None else result + site.typed(bias, "float32")))


def _has_static_window(_call: Call, _x: Any, *settings: Any) -> None:
    if any(isinstance(n, torch.SymInt) for s in settings if isinstance(s, list | tuple) for n in s):
        raise Unsupported("its window, stride or padding is an open size")


@converts("convolution", _has_static_window)
def _convolution(
    site: Site, x: Any, weight: Any, bias: Any, strides: list[int], padding: list[int],
    dilation: list[int], transposed: bool, output_padding: list[int], groups: int,
) -> Any:  # fmt: skip
    rank = x.ty.ndim - 2
    given = {"strides": strides, "padding": padding, "dilation": dilation}
    given |= {"output_padding": output_padding} if transposed else {}
    options = {name: list(sizes) * (rank // len(sizes)) for name, sizes in given.items()}
    build = getattr(op.nn, f"conv{rank}d{'_transpose' if transposed else ''}")
    result = build(x, weight, groups=groups, **options)
    if bias is not None:
        result += op.reshape(site.cast(bias), [1, -1, *[1] * rank])
    return site.reshape(site.emit(result), site.shape)


def _affine(site: Site, shape: Sequence[Any], dtype: str, weight: Any, bias: Any) -> list[Any]:
    def filled(value: int) -> Any:
        if all(isinstance(size, int) for size in shape):
            return relax.const(np.full(shape, value), dtype)
        return site.broadcast(site.typed(value, dtype), shape)

    pairs = ((weight, 1), (bias, 0))
    return [filled(value) if given is None else site.typed(given, dtype) for given, value in pairs]


def _norm_dtype(site: Site, *vectors: Any) -> str:
    """Under autocast, 16-bit rows meet fp32 weights."""
    same = all(vector is None or dtype_of(vector) == site.dtype for vector in vectors)
    return site.dtype if same else site.wide_dtype


def _statistics(site: Site, x: Any, axes: list[int], eps: Any) -> tuple[Any, Any, Any]:
    """The centred values, their mean, and one over their deviation."""
    x = site.typed(x, site.wide_dtype)
    mean = site.emit(op.mean(x, axes, keepdims=True))
    centred = site.emit(x - mean)
    variance = op.mean(op.square(centred), axes, keepdims=True)
    return centred, mean, site.emit(op.rsqrt(variance + site.typed(eps, site.wide_dtype)))


@converts("native_layer_norm")
def _layer_norm(site: Site, x: Any, shape: list[Any], weight: Any, bias: Any, eps: float) -> Any:
    axes, dtype = list(range(-len(shape), 0)), _norm_dtype(site, weight, bias)
    vectors = _affine(site, site.shape[axes[0] :], dtype, weight, bias)
    result = op.nn.layer_norm(site.typed(x, dtype), *vectors, axes, eps)
    if 1 in site.call.used or 2 in site.call.used:
        return [result, *_statistics(site, x, axes, eps)[1:]]
    return [result]


@converts("rms_norm")
def _rms_norm(site: Site, x: Any, shape: list[Any], weight: Any = None, eps: Any = None) -> Any:
    if eps is None:
        eps = float(np.finfo(site.wide_dtype).eps)
    axes, dtype = list(range(-len(shape), 0)), _norm_dtype(site, weight)
    scale, _ = _affine(site, site.shape[axes[0] :], dtype, weight, None)
    return op.nn.rms_norm(site.typed(x, dtype), scale, axes, eps)


def _only_first(call: Call, *args: Any) -> None:
    """For an operator whose other results serve training."""
    if any(number in call.used for number in range(1, len(call.result))):
        raise Unsupported("only its first result can be imported")
    _has_static_window(call, *args)


@converts("_fused_rms_norm", _only_first)
def _fused_rms_norm(site: Site, *args: Any) -> Any:
    """What an RMSNorm has become in a program that was decomposed for a GPU."""
    return [_rms_norm(site, *args)]


@converts("_native_batch_norm_legit_no_training _batch_norm_no_update", _only_first)
def _batch_norm(
    site: Site, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, _momentum: float,
    eps: float,
) -> Any:  # fmt: skip
    dtype = _norm_dtype(site, weight, bias, mean, variance)
    x, *statistics = (site.typed(tensor, dtype) for tensor in (x, mean, variance))
    vectors = _affine(site, shape_of(mean), dtype, weight, bias)
    normalised = op.nn.batch_norm(x, *vectors, *statistics, axis=1, epsilon=eps, training=False)
    return [site.emit(normalised)[0]]


@converts("native_group_norm")
def _group_norm(
    site: Site, x: Any, weight: Any, bias: Any, batch: Any, channels: Any, pixels: Any, groups: int,
    eps: float,
) -> Any:  # fmt: skip
    batch, channels, pixels = map(site.sizes, (batch, channels, pixels))
    has_statistics = 1 in site.call.used or 2 in site.call.used
    if x.ty.ndim > 2 and isinstance(channels, int) and not has_statistics:
        # TVM's operator refuses bfloat16.
        dtype = site.wide_dtype if site.dtype == "bfloat16" else _norm_dtype(site, weight, bias)
        vectors, axes = _affine(site, [channels], dtype, weight, bias), list(range(2, x.ty.ndim))
        return [op.nn.group_norm(site.typed(x, dtype), *vectors, groups, 1, axes, eps)]
    rows = site.reshape(x, [batch, groups, channels // groups * pixels])
    centred, mean, factor = _statistics(site, rows, [-1], eps)
    result = site.reshape(site.emit(centred * factor), site.shape)
    for given, build in ((weight, op.multiply), (bias, op.add)):
        if given is not None:
            vector = site.typed(given, site.wide_dtype)
            result = build(result, site.reshape(vector, [channels, *[1] * (x.ty.ndim - 2)]))
    return [result, *(site.reshape(part, [batch, groups]) for part in (mean, factor))]


def _pooled(site: Site, name: str, x: Any, window: Sequence[Any], *options: Any) -> Any:
    """`window` has the size, stride, padding and dilation: one number, or one for each axis."""
    rank = 3 if "3d" in site.name else 2
    if "float" not in site.dtype and "avg" in name:
        raise Unsupported("TVM rounds the mean of integers in another way")
    per_axis = [[*map(site.sizes, sizes)] * (rank // len(sizes)) for sizes in window]
    images = site.reshape(x, [1, *shape_of(x)][-rank - 2 :])
    pooled = site.emit(getattr(op.nn, f"{name}{rank}d")(images, *per_axis, *options))
    return pooled if x.ty.ndim == rank + 2 else op.squeeze(pooled, 0)


@converts("max_pool2d_with_indices max_pool3d_with_indices", _only_first)
def _max_pool(
    site: Site, x: Any, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Any:  # fmt: skip
    return [_pooled(site, "max_pool", x, (size, stride or size, padding, dilation), ceil_mode)]


@converts("avg_pool2d avg_pool3d", _has_static_window)
def _average_pool(
    site: Site, x: Any, size: Any, stride: Any = (), padding: Any = (0,), ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Any:  # fmt: skip
    if divisor_override is not None:
        raise Unsupported("TVM has no divisor_override")
    window = (size, stride or size, padding, (1,))
    return _pooled(site, "avg_pool", x, window, ceil_mode, count_include_pad)


@converts("_adaptive_avg_pool2d _adaptive_avg_pool3d", _has_static_window)
def _adaptive_pool(site: Site, x: Any, size: list[int]) -> Any:
    return _pooled(site, "adaptive_avg_pool", x, [size])


@converts("adaptive_max_pool2d adaptive_max_pool3d", _only_first)
def _adaptive_max_pool(site: Site, x: Any, size: list[int]) -> Any:
    outer, inner = shape_of(x)[: -len(size)], shape_of(x)[-len(size) :]
    if not all(provable(n % count == 0) for n, count in zip(inner, size, strict=True)):
        raise Unsupported("its windows differ in size")
    cut = [part for n, count in zip(inner, size, strict=True) for part in (count, n // count)]
    return [op.max(site.reshape(x, [*outer, *cut]), list(range(-1, -len(cut), -2)))]
