"""Converters of operators that read or write at places which a tensor holds.

The build checks each index of a `take`, a gather or a scatter.
"""

import math
from typing import Any

import torch
from tvm import relax
from tvm.relax import op

from ....codegen.errors import Unsupported
from ....patterns.pointwise.writes import ANY_ORDER
from ...building import data_of, dtype_of, provable, shape_of, take
from .site import Call, Site, converts

_SERIAL = "TVM scatters one element at a time"
_REDUCTIONS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


def _checked(site: Site, indices: Any, size: Any) -> Any:
    """The same indices, or an error if one lies outside the size or below zero."""
    known = data_of(indices) if dtype_of(indices) == "int64" and isinstance(size, int) else None
    if known is not None and ((known >= 0) & (known < size)).all():
        return indices
    return site.emit(take(site.emit(op.arange(0, size, 1, "int64")), indices, 0))


def _at_least_1d(site: Site, x: Any) -> Any:
    return x if x.ty.ndim else site.reshape(x, [1])


@converts("embedding")
def _embedding(_site: Site, table: Any, indices: Any, *_training_options: Any) -> Any:
    return take(table, indices, 0)


@converts("index_select")
def _index_select(site: Site, x: Any, dim: int, indices: Any) -> Any:
    return site.reshape(site.emit(take(_at_least_1d(site, x), indices, dim)), site.shape)


@converts("take")
def _take_flat(site: Site, x: Any, indices: Any) -> Any:
    count = math.prod(shape_of(x))
    return take(site.reshape(x, [count]), site.from_the_end(indices, count), 0)


@converts("one_hot")
def _one_hot(site: Site, x: Any, _classes: Any) -> Any:
    classes = site.shape[-1]
    chosen = op.expand_dims(_checked(site, x, classes), -1)
    return site.cast(site.emit(op.equal(chosen, op.arange(0, classes, 1, "int64"))))


@converts("gather")
def _gather(site: Site, x: Any, dim: int, indices: Any, **_: Any) -> Any:
    x, indices = _at_least_1d(site, x), _at_least_1d(site, indices)
    return site.reshape(site.emit(op.gather_elements(x, indices, dim % x.ty.ndim)), site.shape)


def _indexed_in_order(site: Site, x: Any, indices: list[Any]) -> Any:
    """`x[indices]` as a view, if each index only counts along an axis of its own."""
    counts = [None if index is None else site.counting_axis(index) for index in indices]
    known = [count for count in counts if count]
    axes = [axis for axis, _ in known if axis]
    if len(known) < x.ty.ndim or axes != sorted(set(axes)):
        return None
    if any(provable(n > size) for (_, n), size in zip(known, shape_of(x), strict=True)):
        return None
    for axis, (_, length) in enumerate(known):
        site.require(length <= shape_of(x)[axis])
        x = site.window(x, axis, 0, length)
    return site.reshape(x, site.shape)


def _by_positions(_call: Call, _x: Any, indices: list[Any], *_: Any) -> None:
    if any(i is not None and i.dtype in (torch.bool, torch.uint8) for i in indices):
        raise Unsupported("a mask as an index gives a shape that depends on its values")


def _with_one_indexed_axis(site: Site, x: Any, indices: list[Any]) -> tuple[Any, Any, int]:
    """`x` with the indexed axes merged into one, the indices along that, and its number."""
    shape = shape_of(x)
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    places = [site.from_the_end(indices[axis], shape[axis]) for axis in axes]
    flat = places[0] if len(axes) == 1 else _checked(site, places[0], shape[axes[0]])
    for axis, along in zip(axes[1:], places[1:], strict=True):
        size = site.typed(shape[axis], "int64")
        flat = site.emit(flat * size + _checked(site, along, shape[axis]))
    others = [axis for axis in range(len(shape)) if axis not in axes]
    # Indexed axes that are not neighbours come first in the result.
    place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    gathered = site.emit(op.permute_dims(x, [*others[:place], *axes, *others[place:]]))
    merged = [shape[axis] for axis in others]
    merged.insert(place, math.prod(shape[axis] for axis in axes))
    return site.reshape(gathered, merged), flat, place


@converts("index.Tensor _unsafe_index.Tensor", _by_positions)
def _index(site: Site, x: Any, indices: list[Any]) -> Any:
    view = _indexed_in_order(site, x, indices)
    return take(*_with_one_indexed_axis(site, x, indices)) if view is None else view


def _fills_a_mask(indices: list[Any], values: Any, accumulate: bool) -> bool:
    return len(indices) == 1 and indices[0].dtype == torch.bool and not (values.ndim or accumulate)


def _assigns_by_positions(
    call: Call, x: Any, indices: list[Any], values: Any, add: bool = False
) -> None:
    if not _fills_a_mask(indices, values, add):
        _by_positions(call, x, indices)


def _overwriting(site: Site) -> str:
    """PyTorch leaves open which of several updates of one element stays."""
    if site.dtype == "float64" or torch.are_deterministic_algorithms_enabled():
        site.prefer_pytorch(_SERIAL)
        return "update"
    return ANY_ORDER


def _not_from_the_end(site: Site, indices: Any, size: Any) -> Any:
    """Those below zero become too large, since a scatter would take them."""
    indices = site.typed(indices, "int64")
    is_negative = op.less(indices, site.typed(0, "int64"))
    return site.emit(op.where(is_negative, site.typed(size, "int64"), indices))


def _as_neighbours(site: Site, x: Any, indices: list[Any]) -> list[Any]:
    """Indexed axes that are no neighbours come first in the values; so they do once all count."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    if axes[-1] - axes[0] < len(axes):
        return indices
    behind, filled = axes[-1] + 1 - len(axes), []
    later = behind
    for index, size in zip(indices[: axes[-1] + 1], shape_of(x), strict=False):
        later -= index is None
        own = site.emit(op.arange(0, size, 1, "int64")) if index is None else index
        filled.append(
            site.reshape(own, [*shape_of(own), *[1] * (later if index is None else behind)])
        )
    return filled


def _put(site: Site, x: Any, place: int, rows: Any, values: Any, reduction: str) -> Any:
    """`x` with `values` at the `rows` of one axis."""
    shape, count = shape_of(x), math.prod(shape_of(rows))
    before, after = shape[:place], shape[place + 1 :]
    values = site.reshape(values, shape_of(values)[-len(shape) + 1 - rows.ty.ndim :] or [])
    values = site.broadcast(site.cast(values), [*before, *shape_of(rows), *after])
    places = site.reshape(_not_from_the_end(site, rows, shape[place]), [count, *[1] * len(after)])
    written = [*before, count, *after]
    places, values = site.broadcast(places, written), site.reshape(values, written)
    scattered = op.scatter_elements(x, places, values, place, reduction)
    return site.reshape(site.emit(scattered), site.shape)


@converts("index_put _unsafe_index_put", _assigns_by_positions)
def _assign(site: Site, x: Any, indices: list[Any], values: Any, accumulate: bool = False) -> Any:
    if indices[0] is not None and dtype_of(mask := indices[0]) == "bool":
        trailing = [1] * (x.ty.ndim - mask.ty.ndim)
        return op.where(site.reshape(mask, [*shape_of(mask), *trailing]), site.cast(values), x)
    if accumulate:
        site.prefer_pytorch(_SERIAL)
    x, flat, place = _with_one_indexed_axis(site, x, _as_neighbours(site, x, indices))
    return _put(site, x, place, flat, values, "add" if accumulate else _overwriting(site))


@converts("index_copy")
def _index_copy(site: Site, x: Any, dim: int, indices: Any, values: Any) -> Any:
    x, indices, values = (_at_least_1d(site, tensor) for tensor in (x, indices, values))
    return _put(site, x, dim % x.ty.ndim, indices, values, _overwriting(site))


def _scattered(site: Site, x: Any, dim: int, indices: Any, source: Any, reduction: str) -> Any:
    if reduction != ANY_ORDER:
        site.prefer_pytorch(_SERIAL)
    x, indices = _at_least_1d(site, x), _at_least_1d(site, indices)
    if (source := site.cast(source)).ty.ndim:
        for axis, size in enumerate(shape_of(indices)):
            source = site.window(source, axis, 0, size)
    places = _not_from_the_end(site, indices, shape_of(x)[dim])
    updates = site.broadcast(source, shape_of(indices))
    result = op.scatter_elements(x, places, updates, dim % x.ty.ndim, reduction)
    return site.reshape(site.emit(result), site.shape)


@converts("scatter.src scatter.value scatter_add")
def _scatter(site: Site, x: Any, dim: int, indices: Any, source: Any) -> Any:
    reduction = "add" if site.name == "scatter_add" else _overwriting(site)
    return _scattered(site, x, dim, indices, source, reduction)


def _reduces_into_itself(_call: Call, *args: Any, include_self: bool = True) -> None:
    if not include_self or args[-1] not in _REDUCTIONS:
        raise Unsupported("TVM has no such reduction in a scatter")


@converts("scatter_reduce.two", _reduces_into_itself)
def _scatter_reduce(site: Site, *args: Any, **_: Any) -> Any:
    x, dim, indices, source, reduction = args
    return _scattered(site, x, dim, indices, source, _REDUCTIONS[reduction])


def _places_of_nonzeros(site: Site, x: Any) -> Any:
    site.prefer_pytorch("its shape depends on the values in a tensor")
    shape = [x.ty.ndim, site.sizes.define(site.call.result.shape[0], "count")]
    return site.builder.match_cast(op.nonzero(x), relax.TensorType(shape, "int64"))


@converts("nonzero")
def _nonzero(site: Site, x: Any) -> Any:
    return op.permute_dims(_places_of_nonzeros(site, x))


@converts("masked_select")
def _masked_select(site: Site, x: Any, mask: Any) -> Any:
    shape = shape_of(site.emit(op.where(mask, x, x)))
    x, mask = (site.reshape(site.broadcast(t, shape), [math.prod(shape)]) for t in (x, mask))
    return take(x, site.emit(op.squeeze(_places_of_nonzeros(site, mask), 0)), 0)


@converts("masked_scatter")
def _masked_scatter(site: Site, x: Any, mask: Any, source: Any) -> Any:
    """As a model puts an image's features among its tokens. Too short a source is a bad index."""
    site.prefer_pytorch("TVM would keep an index for each element")
    mask = site.broadcast(mask, site.shape)
    taken = site.emit(op.cumsum(site.typed(site.reshape(mask, [math.prod(site.shape)]), "int64")))
    # The elements in front of the first that is taken read a spare one, so a source may be empty.
    spare = site.emit(op.zeros([1], site.dtype))
    values = site.emit(op.concat([spare, site.reshape(source, [math.prod(shape_of(source))])]))
    return op.where(mask, site.reshape(site.emit(take(values, taken, 0)), site.shape), x)
