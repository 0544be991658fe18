"""Converters of what a mixture of experts calls: grouped matmuls, and the count of their rows."""

from typing import Any

import torch
from tvm.relax import op

from ....codegen.errors import Unsupported
from ...building import dtype_of, is_one, shape_of
from .site import Call, Site, converts

_MOST_BINS = 1024  # each is compared with every value


def _groups_rows(
    call: Call, x: Any, weights: Any, offs: Any = None, bias: Any = None, *_: Any, **__: Any
) -> None:
    if offs is None or (x.ndim, weights.ndim) != (2, 3) or bias is not None:
        raise Unsupported("only groups of rows, each with a matrix and no bias, have a kernel")
    if x.dtype not in (torch.float16, torch.bfloat16, torch.float32) or weights.dtype != x.dtype:
        raise Unsupported(f"no grouped kernel multiplies {x.dtype} by {weights.dtype}")


@converts("aten::_grouped_mm transformers::grouped_mm_fallback", _groups_rows)
def _grouped_matmul(site: Site, x: Any, weights: Any, offs: Any, *_: Any, **__: Any) -> Any:
    """In the form that `cutlass.matmul_grouped` takes."""
    (count, depth), groups = shape_of(x), shape_of(weights)[0]
    if dtype_of(offs) != "int32":
        offs = op.minimum(op.maximum(offs, site.typed(0, "int64")), site.typed(count, "int64"))
    ends = site.reshape(site.typed(site.emit(offs), "int32"), [groups])
    rows = site.emit(op.arange(0, count, 1, "int32"))
    # The look-up is of the tensor as it is stored, so that this view cancels the model's own.
    axes = [0, 2, 1] if is_one(site.call.args[1].stride(1)) else [0, 1, 2]
    own = op.take(op.permute_dims(weights, axes), op.bucketize(rows, ends, right=True), 0, "clip")
    product = op.matmul(site.reshape(x, [count, 1, depth]), op.permute_dims(own, axes), site.dtype)
    result = site.reshape(site.emit(product), site.shape)
    if site.name == "_grouped_mm":
        return result  # its rows behind the last group may hold anything
    is_in_a_group = op.less(op.arange(0, count, 1, "int32"), site.window(ends, 0, groups - 1, 1))
    mask = site.reshape(site.emit(is_in_a_group), [count, 1])
    return op.where(mask, result, site.typed(0, site.dtype))


def _has_a_range(_call: Call, x: Any, bins: Any = 100, min: Any = 0, max: Any = 0) -> None:
    if not all(isinstance(n, int | float) for n in (bins, min, max)) or not min < max:
        raise Unsupported("its range depends on the values in a tensor")
    if bins > _MOST_BINS or x.dtype not in (torch.float32, torch.int32, torch.int64):
        raise Unsupported(f"it has over {_MOST_BINS} bins, or counts no fp32, int32 or int64")
    if not x.dtype.is_floating_point and (min % 1 or max % 1):
        raise Unsupported("it counts integers between fractions")


def _bin_of_each(site: Site, x: Any, bins: int, min: Any, max: Any) -> Any:
    """It is -1 for a value outside."""
    dtype, divide = ("float32", op.divide) if "float" in site.dtype else ("int64", op.floor_divide)
    x = site.typed(x, dtype)
    low, high, count, last = (site.typed(n, dtype) for n in (min, max, bins, bins - 1))
    place = op.minimum(divide((x - low) * count, site.typed(max - min, dtype)), last)
    is_inside = op.logical_and(op.greater_equal(x, low), op.less_equal(x, high))
    return site.typed(site.emit(op.where(is_inside, place, site.typed(-1, dtype))), "int32")


@converts("histc", _has_a_range)
def _histogram(site: Site, x: Any, bins: int = 100, min: Any = 0, max: Any = 0) -> Any:
    cast = site.producer(x, "astype")
    is_whole = "int" in site.dtype or (cast is not None and "int" in dtype_of(cast.args[0]))
    x = site.emit(op.reshape(x, [1, -1]))
    # Integers that each have a bin are counted in the form that `cutlass.counting_sort` takes.
    if not (is_whole and (min, max) == (0, bins - 1)):
        x = _bin_of_each(site, x, bins, min, max)
    numbers = site.typed(site.emit(op.arange(0, bins, 1, "int32")), dtype_of(x))
    hits = op.equal(x, op.reshape(numbers, [bins, 1]))
    return site.cast(site.emit(op.sum(op.astype(hits, "int32"), 1)))
