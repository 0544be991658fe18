"""Operators that read or write at indices. The build checks each index when it is used."""

from typing import Any, Literal

import numpy as np
from tvm.relax import op

from ....codegen.errors import Unsupported
from ....patterns.pointwise.writes import ANY_ORDER
from ...building import data_of, dtype_of, position, shape_of, take
from ...sizes import count, is_static, simplest
from ..site import Site
from ..table import Value, converts
from ..values import constant, elements_of
from .elementwise import cast

Reduction = Literal["none", "add", "mul", "max", "min"]


def _places(site: Site, indices: Any, size: Any) -> Any:
    """The indices, none of which counts from the end."""
    if "int" not in dtype_of(indices):
        raise Unsupported(f"its indices are {dtype_of(indices)}")
    if (data := data_of(indices)) is None or not data.size:
        return site.from_the_end(indices, size)
    for index in (int(data.min()), int(data.max())):
        inside = index < size if index >= 0 else -index <= size
        site.check(inside, f"the index {index} is out of range for an axis of size {size}")
    if is_static(size) or data.min() >= 0:
        return constant(data % size if is_static(size) else data, "int64")
    return site.from_the_end(indices, size)


@converts("Gather")
def gather(site: Site, x: Any, indices: Value, *, axis: int = 0) -> Any:
    shape, elements = shape_of(x), elements_of(indices)
    size = shape[axis := site.axis(axis, len(shape))]
    if elements is None or elements.size != 1:
        return take(x, _places(site, site.tensor(indices), size), axis)
    index = elements.flat[0]
    for inside in (index < size, -index <= size):
        site.check(inside, f"the index {index} is out of range for an axis of size {size}")
    row = site.window(x, axis, simplest(position(index, size)), 1)
    return site.reshape(row, [*shape[:axis], *elements.shape, *shape[axis + 1 :]])


def _element_places(site: Site, x: Any, indices: Any, axis: int) -> Any:
    sizes = zip(site.rank(indices, x.ty.ndim), shape_of(x), strict=True)
    for own, size in (pair for at, pair in enumerate(sizes) if at != axis):
        site.check(own <= size, f"its indices have an axis of size {own}, and its data of {size}")
    return _places(site, indices, shape_of(x)[axis])


@converts("GatherElements")
def _gather_elements(site: Site, x: Any, indices: Any, *, axis: int = 0) -> Any:
    axis = site.axis(axis, x.ty.ndim)
    return op.gather_elements(x, _element_places(site, x, indices, axis), axis)


@converts("Scatter ScatterElements")
def _scatter_elements(
    site: Site, x: Any, indices: Any, updates: Any, *, axis: int = 0, reduction: Reduction = "none"
) -> Any:
    places = _element_places(site, x, indices, axis := site.axis(axis, x.ty.ndim))
    updates = site.fitted(updates, shape_of(indices))
    # Relax's operator would count from the end once more.
    places = site.within(places, shape_of(x)[axis])
    return op.scatter_elements(x, places, updates, axis, reduction.replace("none", "update"))


def _coordinates(site: Site, indices: Any, sizes: list[Any]) -> list[Any]:
    """Those of the tuples along the last axis, each with that axis of size 1."""
    depth = site.static(shape_of(indices)[-1], "the length of its index tuples")
    site.check(0 < depth <= len(sizes), f"it has {depth} indices for {len(sizes)} axes")
    return [_places(site, site.window(indices, -1, at, 1), sizes[at]) for at in range(depth)]


@converts("GatherND")
def _gather_tuples(site: Site, x: Any, indices: Any, *, batch_dims: int = 0) -> Any:
    """As one look-up, which fuses with its neighbours."""
    shape = shape_of(x)
    indices = site.fitted(indices, shape[:batch_dims] + [None] * (indices.ty.ndim - batch_dims))
    coordinates, outer = _coordinates(site, indices, shape[batch_dims:]), shape_of(indices)[:-1]
    batches = [*shape[:batch_dims], *[1] * (indices.ty.ndim - batch_dims)]
    flat = site.reshape(site.iota(count(batches)), batches)
    for places, size in zip(coordinates, shape[batch_dims:], strict=False):
        flat = site.emit(flat * site.typed(size, "int64") + site.within(places, size))
    merged = batch_dims + len(coordinates)
    rows = site.reshape(x, [count(shape[:merged]), *shape[merged:]])
    return take(rows, site.reshape(flat, outer), 0)


@converts("ScatterND")
def _scatter_tuples(
    site: Site, x: Any, indices: Any, updates: Any, *, reduction: Reduction = "none"
) -> Any:
    coordinates = _coordinates(site, indices, shape_of(x))
    updates = site.fitted(updates, shape_of(indices)[:-1] + shape_of(x)[len(coordinates) :])
    places = site.joined(coordinates, -1)
    return op.scatter_nd(x, places, updates, reduction.replace("none", "update"))


@converts("TensorScatter")
def _write_to_cache(
    site: Site, cache: Any, update: Any, starts: Any = None, *, axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Any:  # fmt: skip
    shape, axis = shape_of(cache), site.axis(axis, cache.ty.ndim)
    site.check(axis > 0, "its axis is the batch's")
    update = site.fitted(update, [*shape[:axis], None, *shape[axis + 1 :]])
    places = site.iota(shape_of(update)[axis], len(shape) - axis - 1)
    if starts is not None:
        places = site.emit(places + site.per_channel(starts, cache, 0))
    if mode == "circular":
        places = site.emit(op.floor_mod(places, site.typed(shape[axis], "int64")))
    places = site.broadcast(site.within(places, shape[axis]), shape_of(update))
    # Only an update that is longer than a circular cache has a place twice.
    site.check(shape_of(update)[axis] <= shape[axis], "its update is longer than its cache")
    return op.scatter_elements(cache, places, update, axis, ANY_ORDER)


def reversed_within(site: Site, x: Any, lengths: Any, batch_axis: int, time_axis: int) -> Any:
    size = shape_of(x)[time_axis]
    lengths = site.per_channel(site.within(lengths, size + 1), x, batch_axis)
    times = site.iota(size, x.ty.ndim - time_axis - 1)
    places = site.emit(op.where(times < lengths, lengths - times - site.typed(1, "int64"), times))
    return site.emit(op.gather_elements(x, site.broadcast(places, shape_of(x)), time_axis))


@converts("ReverseSequence")
def _reverse_sequence(
    site: Site, x: Any, lengths: Any, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Any:
    site.check(batch_axis != time_axis, "its batch and its time are the same axis")
    return reversed_within(site, x, lengths, batch_axis, time_axis)


@converts("NonZero")
def _non_zero(site: Site, x: Any) -> Any:
    if (data := data_of(x)) is not None:
        return constant(np.nonzero(np.atleast_1d(data)), "int64")
    truths = cast(site, site.reshape(x, shape_of(x) or [1]), "bool")
    return site.shaped(op.nonzero(truths), [truths.ty.ndim, None])


@converts("Compress")
def _compress(site: Site, x: Any, condition: Any, *, axis: int | None = None) -> Any:
    site.rank(condition, 1)
    places = site.emit(op.flatten(_non_zero(site, condition)))
    if axis is None:
        return take(site.emit(op.flatten(x)), places, 0)
    return take(x, places, site.axis(axis, x.ty.ndim))
