"""Converters of reductions, which sum in fp32, and of layers, in their operands' own precision."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tvm import relax
from tvm.relax import op

from ..codegen.errors import Unsupported
from .building import shape_of, take
from .torch_attention import scaled_dot_product_attention
from .torch_values import Converter, Converters, Site, constant

CONVERTERS = Converters()
_converts = CONVERTERS.register
_converts("scaled_dot_product_attention.default")(scaled_dot_product_attention)


def _reduce(build: Converter, site: Site, x: Any, dim: Any = None, *_: Any, **__: Any) -> Any:
    axes = [dim] if isinstance(dim, int) else list(dim or range(x.ty.ndim))
    keeps = len(site.shape) == x.ty.ndim
    if site.dtype == "bool" or site.node.target.__name__.startswith("any."):
        x = site.typed(site.typed(x, "bool"), "int8")
    elif build in (op.sum, op.mean, op.prod):
        x = site.typed(x, site.wide_dtype)
    return site.cast(site.emit(build(x, axes, keepdims=keeps)) if x.ty.ndim else x)


for _names, _build in {
    "sum.default sum.dim_IntList": op.sum,
    "mean.default mean.dim": op.mean,
    "prod.default prod.dim_int": op.prod,
    "amax.default any.default any.dim any.dims": op.max,
    "amin.default": op.min,
}.items():
    _converts(_names)(functools.partial(_reduce, _build))


@_converts("max.dim min.dim")
def _extreme_and_index(site: Site, x: Any, dim: int, keepdim: bool = False) -> Any:
    if not x.ty.ndim:
        return site.emit(relax.Tuple([x, relax.const(0, "int64")]))
    name = site.node.target.__name__.removesuffix(".dim")
    both = (getattr(op, kind)(x, dim, keepdim) for kind in (name, f"arg{name}"))
    return site.emit(relax.Tuple(list(both)))


@_converts("var.correction")
def _variance(
    site: Site, x: Any, dim: Any = None, correction: Any = 1, keepdim: bool = False
) -> Any:
    wide, axes = site.wide_dtype, list(dim or range(x.ty.ndim))
    x = site.typed(x, wide)
    squares = op.square(x - op.mean(x, axes, keepdims=True))
    count = site.typed(math.prod(shape_of(x)[axis] for axis in axes), wide)
    freedom = op.maximum(
        count - site.typed(1 if correction is None else correction, wide), site.typed(0, wide)
    )
    return site.cast(site.emit(op.sum(squares, axes, keepdims=keepdim) / freedom))


@_converts("linalg_vector_norm.default")
def _vector_norm(
    site: Site, x: Any, ord: float = 2, dim: Any = None, keepdim: bool = False, **_: Any
) -> Any:
    wide, axes = site.wide_dtype, list(dim or range(x.ty.ndim))
    x = site.typed(x, wide)

    def reduced(build: Converter, values: Any) -> Any:
        return build(values, axes, keepdims=keepdim) if axes else values

    if math.isinf(ord):
        norm = reduced(op.max if ord > 0 else op.min, op.abs(x))
    elif ord == 0:
        norm = reduced(op.sum, op.astype(op.not_equal(x, site.typed(0, wide)), wide))
    elif ord == 2:
        norm = op.sqrt(reduced(op.sum, op.square(x)))
    else:
        powers = reduced(op.sum, op.power(op.abs(x), site.typed(ord, wide)))
        norm = op.power(powers, site.typed(1 / ord, wide))
    return site.cast(site.emit(norm))


@_converts("cumsum.default")
def _cumsum(site: Site, x: Any, dim: int, **_: Any) -> Any:
    return site.cast(site.emit(op.cumsum(site.typed(x, site.wide_dtype), dim, site.wide_dtype)))


@_converts("_softmax.default")
def _softmax(site: Site, x: Any, dim: int, _half_to_float: bool) -> Any:
    return op.nn.softmax(site.cast(x), dim)


@_converts("matmul.default mm.default bmm.default")
def _matmul(_site: Site, a: Any, b: Any) -> Any:
    return op.matmul(a, b)


@_converts("linear.default")
def _linear(site: Site, x: Any, weight: Any, bias: Any = None) -> Any:
    product = op.matmul(x, op.permute_dims(weight))
    return product if bias is None else product + site.cast(bias)


@_converts("addmm.default")
def _addmm(site: Site, bias: Any, a: Any, b: Any, beta: Any = 1, alpha: Any = 1) -> Any:
    def scaled(value: Any, factor: Any) -> Any:
        return value if factor == 1 else value * site.cast(factor)

    product = scaled(op.matmul(a, b), alpha)
    return product if beta == 0 else product + scaled(bias, beta)


@_converts("convolution.default")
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
    return result if bias is None else result + op.reshape(bias, [1, -1, *[1] * rank])


def _affine(site: Site, shape: Sequence[int], weight: Any, bias: Any) -> list[Any]:
    return [
        relax.const(np.full(shape, default), site.dtype) if given is None else site.cast(given)
        for given, default in ((weight, 1), (bias, 0))
    ]


def _only_first(site: Site, result: Any) -> list[Any]:
    """The results of an operator whose others serve training."""
    if any(user.users and user.args[1] for user in site.node.users):
        raise Unsupported("only its first result can be imported")
    return [site.emit(result)] * len(site.node.meta["val"])


@_converts("native_layer_norm.default")
def _layer_norm(site: Site, x: Any, shape: list[int], weight: Any, bias: Any, eps: float) -> Any:
    axes = list(range(-len(shape), 0))
    return _only_first(site, op.nn.layer_norm(x, *_affine(site, shape, weight, bias), axes, eps))


@_converts("rms_norm.default")
def _rms_norm(site: Site, x: Any, shape: list[int], weight: Any = None, eps: Any = None) -> Any:
    if eps is None:
        eps = torch.finfo(getattr(torch, site.wide_dtype)).eps
    scale, _ = _affine(site, shape, weight, None)
    return op.nn.rms_norm(x, scale, list(range(-len(shape), 0)), eps)


@_converts("_fused_rms_norm.default")
def _fused_rms_norm(site: Site, *args: Any) -> Any:
    """What an RMSNorm has become in a program that was decomposed for a GPU."""
    return _only_first(site, _rms_norm(site, *args))


@_converts("_native_batch_norm_legit_no_training.default")
def _batch_norm(
    site: Site, x: Any, weight: Any, bias: Any, mean: Any, variance: Any, _momentum: float,
    eps: float,
) -> Any:  # fmt: skip
    statistics = [
        *_affine(site, shape_of(mean), weight, bias),
        site.cast(mean),
        site.cast(variance),
    ]
    normalised = op.nn.batch_norm(x, *statistics, axis=1, epsilon=eps, training=False)
    return _only_first(site, site.emit(normalised)[0])


def _pooled(site: Site, kind: str, x: Any, window: Sequence[Any], *options: Any) -> Any:
    """`window` has the size, stride, padding and dilation: one number, or one for each axis."""
    rank = 3 if "3d" in site.node.target.__name__ else 2
    size, stride, *rest = window
    per_axis = [list(sizes) * (rank // len(sizes)) for sizes in (size, stride or size, *rest)]
    images = site.reshape(x, [1, *shape_of(x)][-rank - 2 :])
    pooled = site.emit(getattr(op.nn, f"{kind}_pool{rank}d")(images, *per_axis, *options))
    return pooled if x.ty.ndim == rank + 2 else op.squeeze(pooled, 0)


@_converts("max_pool2d_with_indices.default max_pool3d_with_indices.default")
def _max_pool(
    site: Site, x: Any, size: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,),
    ceil_mode: bool = False,
) -> Any:  # fmt: skip
    return _only_first(site, _pooled(site, "max", x, (size, stride, padding, dilation), ceil_mode))


@_converts("avg_pool2d.default avg_pool3d.default")
def _average_pool(
    site: Site, x: Any, size: Any, stride: Any = (), padding: Any = (0,), ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Any:  # fmt: skip
    if divisor_override is not None:
        raise Unsupported("TVM has no divisor_override")
    return _pooled(site, "avg", x, (size, stride, padding, (1,)), ceil_mode, count_include_pad)


@_converts("native_group_norm.default")
def _group_norm(
    site: Site, x: Any, weight: Any, bias: Any, batch: Any, channels: int, pixels: Any, groups: int,
    eps: float,
) -> Any:  # fmt: skip
    wide = site.wide_dtype
    rows = site.reshape(site.typed(x, wide), [batch, groups, channels // groups * pixels])
    centred = site.emit(rows - op.mean(rows, -1, keepdims=True))
    variance = op.mean(op.square(centred), -1, keepdims=True)
    result = site.reshape(
        site.emit(centred * op.rsqrt(variance + site.typed(eps, wide))), site.shape
    )
    for given, build in ((weight, op.multiply), (bias, op.add)):
        if given is not None:
            per_channel = site.reshape(site.typed(given, wide), [channels, *[1] * (x.ty.ndim - 2)])
            result = site.emit(build(result, per_channel))
    return _only_first(site, site.cast(result))


def _resized(site: Site, x: Any, scales: Any, mode: str, **options: Any) -> Any:
    """PyTorch itself says where each pixel comes from; TVM's resize rounds in other ways."""
    result = site.typed(x, site.wide_dtype)
    for axis in (2, 3):
        old, new = shape_of(x)[axis], site.shape[axis]
        if not isinstance(old, int) or not isinstance(new, int):
            scale = scales[axis - 2] if scales else None
            if mode != "nearest" or scale is None or scale != int(scale):
                raise Unsupported(
                    "an image of open size can only be repeated a whole number of times"
                )
            result = site.emit(op.repeat(result, int(scale), axis))
            continue
        size = {"scale_factor": scales[axis - 2]} if scales else {"size": new}
        counts = torch.arange(old, dtype=torch.float32)[None, None]
        places = torch.nn.functional.interpolate(counts, mode=mode, **size, **options)[0, 0]
        low = places.long()
        below, above = (
            take(result, constant(at), axis) for at in (low, (low + 1).clamp(max=old - 1))
        )
        part = site.typed(constant((places - low).reshape(-1, *[1] * (3 - axis))), site.wide_dtype)
        below = site.emit(below)
        result = below if mode == "nearest" else site.emit(below + (above - below) * part)
    return site.cast(result)


@_converts("upsample_nearest2d.vec")
def _nearest(site: Site, x: Any, _size: Any, scales: Any) -> Any:
    return _resized(site, x, scales, "nearest")


@_converts("upsample_bilinear2d.vec")
def _bilinear(site: Site, x: Any, _size: Any, align_corners: bool, scales: Any) -> Any:
    return _resized(site, x, scales, "linear", align_corners=align_corners)
