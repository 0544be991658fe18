"""Finds the run of memory under neighbouring windows, and the part of it that is whole vectors."""

import math
from typing import NamedTuple

from ..expr.indices import Axis, Index, Within
from ..expr.sizes import ONE, ZERO, static
from .spec import Access

_RUN = -1  # the number of a run's axis


class Run(NamedTuple):
    """`access` is written in `axis`, along which windows lie `stride` apart.

    Vectors of `width` start at `head`. The guards hold for all of one, or for none of it.
    """

    access: Access
    axis: Axis
    stride: int
    head: int
    width: int


def run_of(access: Access, windows: Axis, taps: Axis, most_lanes: int) -> Run | None:
    """None unless the windows leave no gaps, and cover a vector."""
    stride, lanes = access.index.factor_of(windows), {windows, taps}
    if stride.symbols or not 0 < stride.factor <= taps.extent.factor:
        return None
    axis = Axis(_RUN, static((windows.extent.factor - 1) * stride.factor + taps.extent.factor))
    inside = Index.of(windows) * stride + Index.of(taps)

    def along_run(index: Index) -> Index:
        moves = index.factor_of(taps) == ONE
        return index - inside + Index.of(axis) if moves else index

    guards = tuple(Within(along_run(g.index.plain()), g.extent) for g in access.guards)
    moved = Access(access.tensor, along_run(access.index), guards)
    if moved.axes() & lanes or moved.index.factor_of(axis) != ONE:
        return None
    start, width = moved.index.offset, most_lanes
    limits = [guard for guard in guards if guard.index.factor_of(axis) != ZERO]
    sizes = [size for guard in limits for size in (guard.extent, guard.index.offset - start)]
    for index in (moved.index, *(guard.index for guard in limits)):
        sizes += (factor for atom, factor in index.terms if atom != axis)
    sizes += (term for term in start.terms if term.symbols)
    width = math.gcd(width, *(size.factor for size in sizes))
    head = -sum(term.factor for term in start.terms if not term.symbols) % width
    if width == 1 or head + width > axis.extent.factor:
        return None
    return Run(moved, axis, stride.factor, head, width)
