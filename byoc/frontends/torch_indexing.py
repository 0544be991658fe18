"""Converters of views and look-ups.

Their shapes are PyTorch's own, which has already resolved -1 and clamped the bounds.
"""

import itertools
import math
from typing import Any

from tvm import tirx
from tvm.relax import op

from ..codegen.errors import Unsupported
from .building import dtype_of, is_one, position, same_shape, same_size, shape_of, take
from .torch_values import Converters, Site

CONVERTERS = Converters()
_converts = CONVERTERS.register


@_converts("view.default _unsafe_view.default unsqueeze.default squeeze.dim squeeze.dims")
def _reshape(site: Site, x: Any, *_: Any) -> Any:
    source = site.compact(x)
    if source is not x and "float" not in site.dtype:
        # Positions that only gain or lose axes of one stay compact, so a causal mask shows.
        old, padded = shape_of(x), [1] * x.ty.ndim + shape_of(source)
        long = [axis - len(old) for axis, size in enumerate(old) if not is_one(size)]
        if same_shape([old[axis] for axis in long], [s for s in site.shape if not is_one(s)]):
            kept = (padded[axis] for axis in long)
            x = site.reshape(source, [1 if is_one(size) else next(kept) for size in site.shape])
            return site.broadcast(x, site.shape)
    return site.reshape(x, site.shape)


@_converts("expand.default")
def _expand(site: Site, x: Any, *_: Any, **__: Any) -> Any:
    return site.broadcast(site.compact(x), site.shape)


@_converts("as_strided.default")
def _as_strided(site: Site, x: Any, _shape: Any, strides: Any, offset: Any = None) -> Any:
    """PyTorch uses it to give a tensor the strides of another memory format."""
    source, result = site.node.args[0].meta["val"], site.node.meta["val"]

    def steps(example: Any) -> list[Any]:
        pairs = zip(example.shape, example.stride(), strict=True)
        return [(str(size), str(stride)) for size, stride in pairs if not is_one(size)]

    same_start = str(source.storage_offset()) == str(result.storage_offset())
    in_order = source.is_contiguous() and result.is_contiguous()
    whole = in_order and str(source.numel()) == str(result.numel())
    if not (same_start and (whole or steps(source) == steps(result))):
        raise Unsupported(f"the strides {strides} from offset {offset} do not just reshape")
    return site.reshape(x, site.shape)


def _start(start: Any, size: Any) -> Any:
    begin = 0 if start is None else position(start, size)
    if begin is start:
        return begin
    return max(begin, 0) if isinstance(begin, int) else tirx.max(begin, 0)


@_converts("slice.Tensor")
def _slice(
    site: Site, x: Any, dim: int = 0, start: Any = None, _end: Any = None, step: Any = 1
) -> Any:
    return site.window(x, dim, _start(start, shape_of(x)[dim]), site.shape[dim], step)


@_converts("slice_scatter.default")
def _assign_slice(
    site: Site,
    x: Any,
    source: Any,
    dim: int = 0,
    start: Any = None,
    _end: Any = None,
    step: Any = 1,
) -> Any:
    if not is_one(step):
        raise Unsupported("its step is not 1")
    size, length = shape_of(x)[dim], shape_of(source)[dim]
    if same_size(length, 0):
        return x
    begin = _start(start, size)
    before, after = (
        site.window(x, dim, 0, begin),
        site.window(x, dim, begin + length, size - begin - length),
    )
    return _concatenate(site, [before, source, after], dim)


@_converts("select.int")
def _select(site: Site, x: Any, dim: int, index: Any) -> Any:
    return site.reshape(site.window(x, dim, position(index, shape_of(x)[dim]), 1), site.shape)


@_converts("split_with_sizes.default")
def _split(site: Site, x: Any, lengths: list[Any], dim: int = 0) -> Any:
    ends = list(itertools.accumulate(lengths))
    if len(lengths) > 1 and all(isinstance(size, int) for size in lengths):
        return op.split(x, ends[:-1], dim % x.ty.ndim)
    return [site.window(x, dim, at, n) for at, n in zip([0, *ends], lengths, strict=False)]


@_converts("cat.default")
def _concatenate(site: Site, tensors: list[Any], dim: int = 0) -> Any:
    # PyTorch skips a tensor of shape (0,), whatever the others' rank.
    ranked = [site.cast(x) for x in tensors if x.ty.ndim == len(site.shape)]
    parts = [x for x in ranked if not same_size(shape_of(x)[dim], 0)] or ranked[:1]
    return op.concat(parts, dim) if len(parts) > 1 else parts[0]


@_converts("embedding.default")
def _embedding(_site: Site, table: Any, indices: Any, *_training_options: Any) -> Any:
    return take(table, indices, 0)


@_converts("index_select.default")
def _index_select(site: Site, x: Any, dim: int, indices: Any) -> Any:
    return site.reshape(site.emit(take(x, indices, dim)), site.shape)


@_converts("gather.default")
def _gather(site: Site, x: Any, dim: int, indices: Any, **_: Any) -> Any:
    return op.gather_elements(x, site.typed(indices, "int64"), dim)


def _indexed_in_order(site: Site, x: Any, indices: list[Any]) -> Any:
    """`x[indices]` as a view, if each index only counts along an axis of its own."""
    counts = [None if index is None else site.counting_axis(index) for index in indices]
    known = [count for count in counts if count]
    axes = [axis for axis, _ in known if axis]
    if len(known) < x.ty.ndim or axes != sorted(set(axes)):
        return None
    for axis, (_, length) in enumerate(known):
        site.require(length <= shape_of(x)[axis])
        x = site.window(x, axis, 0, length)
    return site.reshape(x, site.shape)


@_converts("index.Tensor")
def _index(site: Site, x: Any, indices: list[Any]) -> Any:
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if any(dtype_of(indices[axis]) in ("bool", "uint8") for axis in axes):
        raise Unsupported("a mask as an index gives a shape that depends on its values")
    if (view := _indexed_in_order(site, x, indices)) is not None:
        return view
    shape = shape_of(x)
    flat = site.from_the_end(indices[axes[0]], shape[axes[0]])
    for axis in axes[1:]:
        index, size = (
            site.from_the_end(indices[axis], shape[axis]),
            site.typed(shape[axis], "int64"),
        )
        inside = op.logical_and(
            op.greater_equal(index, site.typed(0, "int64")), op.less(index, size)
        )
        flat = site.emit(op.where(inside, flat * size + index, site.typed(-1, "int64")))
    others = [axis for axis in range(len(shape)) if axis not in axes]
    # Indexed axes that are not neighbours come first in the result.
    place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    gathered = site.emit(op.permute_dims(x, [*others[:place], *axes, *others[place:]]))
    merged = [shape[axis] for axis in others]
    merged.insert(place, math.prod(shape[axis] for axis in axes))
    return take(site.reshape(gathered, merged), flat, place)


@_converts("index_put.default")
def _assign(site: Site, x: Any, indices: list[Any], values: Any, accumulate: bool = False) -> Any:
    mask = indices[0]
    if accumulate or len(indices) > 1 or dtype_of(mask) != "bool" or values.ty.ndim:
        raise Unsupported("only `x[mask] = number` can be imported")
    trailing = [1] * (x.ty.ndim - mask.ty.ndim)
    return op.where(site.reshape(mask, [*shape_of(mask), *trailing]), site.cast(values), x)
