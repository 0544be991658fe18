"""Rules of the operators that move elements along an axis, and so change their positions."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tvm import ir
from tvm.relax import op

from ..codegen.expr.sizes import ONE, Shape, Size, static
from ..patterns.graph.nodes import Node
from ..patterns.graph.views import RESHAPES
from .selections import (
    Selection,
    extent,
    positions,
    reshaped,
    selecting,
    shape_of,
    sizes_of,
    without,
)
from .steps import Rule, Step, whole

_Part = tuple[int, Size]  # an axis, and its open or its static factor


def _parts(shape: Shape) -> list[_Part]:
    factors = ((size.over(static(size.factor)) or size, static(size.factor)) for size in shape)
    return [(axis, part) for axis, both in enumerate(factors) for part in both if part != ONE]


def _groups(before: Shape, after: Shape) -> Iterator[tuple[list[_Part], list[_Part]]]:
    """The shortest runs of both shapes that hold the same elements."""
    old, new = _parts(before), _parts(after)
    old_ends, new_ends = (
        {size: at for at, size in enumerate(itertools.accumulate(sizes, operator.mul), 1)}
        for sizes in ([part for _, part in old], [part for _, part in new])
    )
    cuts = [(0, 0), *((at, new_ends[size]) for size, at in old_ends.items() if size in new_ends)]
    for (a, b), (c, d) in itertools.pairwise(cuts):
        yield old[a:c], new[b:d]


def _regrouped(kept: Sequence[np.ndarray], old: list[int], new: list[int]) -> list[np.ndarray]:
    """The positions on each of the `new` axes that a piece of the `old` ones touches."""
    mask = np.ones((), bool)
    for places, size in zip(kept, old, strict=True):
        line = np.zeros(size, bool)
        line[places] = True
        mask = mask[..., None] & line
    mask, axes = mask.reshape(new), set(range(len(new)))
    return [np.flatnonzero(mask.any(tuple(axes - {axis}))) for axis in range(len(new))]


def _reshape(node: Node, wanted: Selection) -> Step:
    source, held, read = node.args[0], dict[int, np.ndarray](), dict[int, np.ndarray]()
    if any(arg.op != "literal" for arg in node.args[1:]):
        return whole(node)
    for old, new in _groups(shape_of(source), shape_of(node)):
        if any(part.symbols for _, part in old + new) or all(a not in wanted for a, _ in new):
            continue
        old_sizes, new_sizes = ([part.factor for _, part in parts] for parts in (old, new))
        outer = [positions(node, wanted, axis) for axis, _ in new]
        # It grows until it is a piece of both shapes.
        while True:
            inner = _regrouped(outer, new_sizes, old_sizes)
            if np.prod(list(map(len, inner))) == np.prod(list(map(len, outer))):
                break
            outer = _regrouped(inner, old_sizes, new_sizes)
        held |= {axis: kept for (axis, _), kept in zip(new, outer, strict=True)}
        read |= {axis: kept for (axis, _), kept in zip(old, inner, strict=True)}
    if not (piece := selecting(node, held)):
        return whole(node)
    reads = [(source, selecting(source, read))]
    return Step(piece, reads, lambda x: reshaped(x, sizes_of(node, piece)))


def _slice(node: Node, wanted: Selection) -> Step:
    """The read does the static cuts, and leaves the others."""
    source, axes, begins, ends, *steps = node.args
    bounds = [axes, begins, ends, *steps]
    if any(bound.op != "tuple" for bound in bounds):
        return whole(node)
    held, read, left = wanted, dict(wanted), []
    for cut in zip(*(bound.args for bound in bounds), strict=True):
        given, begin, end, *rest = (field.scalar() for field in cut)
        if given is None:
            return whole(node)
        axis, step = int(given) % len(shape_of(node)), rest[0] if rest else 1
        if not (begin is None or end is None or step is None or shape_of(source)[axis].symbols):
            places = np.arange(extent(source, axis))[int(begin) : int(end) : int(step)]
            if step > 0 and static(len(places)) == shape_of(node)[axis]:
                read[axis] = places[positions(node, wanted, axis)]
                continue
        held = without(held, axis)
        read.pop(axis, None)
        left.append([axis, *(field.value for field in cut[1:])])

    def build(x: Any) -> Any:
        columns = map(list, zip(*left, strict=True))
        inbound = bool(node.attrs.assume_inbound)
        return op.strided_slice(x, *columns, assume_inbound=inbound) if left else x

    return Step(held, [(source, selecting(source, read))], build)


def split_starts(split: Node) -> tuple[int, np.ndarray | None]:
    """Its axis, and where the parts start and the last one ends, if they tile a static axis."""
    axis = int(split.attrs.axis) % len(shape_of(split))
    if shape_of(split)[axis].symbols:
        return axis, None
    lengths = [int(field.shape.values[axis]) for field in split.ty.fields]
    is_tiled = min(lengths) > 0 and sum(lengths) == extent(split, axis)
    return axis, np.cumsum([0, *lengths]) if is_tiled else None


def _split(node: Node, wanted: Selection) -> Step:
    """It has only the parts of which something is wanted."""
    axis, starts = split_starts(node)
    if starts is None or not wanted:
        return whole(node)
    ends = np.unique(np.searchsorted(positions(node, wanted, axis), starts)).tolist()[1:-1]
    return Step(
        wanted,
        [(node.args[0], wanted)],
        lambda x: op.split(x, ends, axis) if ends else ir.Tuple([x]),
    )


def _item(node: Node, wanted: Selection) -> Step:
    """Reading a piece of a split gives the part that it lies in."""
    split = node.args[0]
    if split.op != "split" or not shape_of(split):
        return whole(node)
    axis, starts = split_starts(split)
    if starts is None or len(starts) < 3:
        return whole(node)
    read = {**wanted, axis: starts[node.value.index] + positions(node, wanted, axis)}
    return Step(wanted, [(split, read)], lambda part: part)


def _concat(node: Node, wanted: Selection) -> Step:
    operands = node.args[0].args
    if node.args[0].var is not None or node.attrs.axis is None:
        return whole(node)
    axis, shape = int(node.attrs.axis) % len(shape_of(node)), shape_of(node)
    differing = [
        a for a in wanted if a != axis and any(shape_of(x)[a] != shape[a] for x in operands)
    ]
    held = without(wanted, *differing, *[axis] * bool(shape[axis].symbols))
    if axis in held and any(shape_of(x)[axis].symbols for x in operands):
        held = without(held, axis)
    if not held:
        return whole(node)
    reads = [(x, held) for x in operands]
    if axis in held:
        starts = np.cumsum([0, *(extent(x, axis) for x in operands)])
        parts = np.split(held[axis], np.searchsorted(held[axis], starts[1:-1]))
        reads = [
            (x, selecting(x, {**held, axis: part - start}))
            for x, part, start in zip(operands, parts, starts, strict=False)
            if len(part)
        ]
    return Step(held, reads, lambda *xs: op.concat(list(xs), axis) if len(xs) > 1 else xs[0])


def shared_evenly(kept: np.ndarray, times: int) -> tuple[np.ndarray, np.ndarray]:
    """Where `times` neighbours share one position: those positions, and `kept`, which grows unless
    it has equally many of each."""
    sources, counts = np.unique(kept // times, return_counts=True)
    is_even = counts.min() == counts.max()
    return sources, kept if is_even else (sources[:, None] * times + np.arange(times)).ravel()


def _repeat(node: Node, wanted: Selection) -> Step:
    source, times = node.args[0], int(node.attrs.repeats)
    if node.attrs.axis is None:
        return whole(node)
    axis = int(node.attrs.axis) % len(shape_of(node))
    held = dict(without(wanted, axis) if shape_of(node)[axis].symbols else wanted)
    read = dict(held)
    if axis in held:
        read[axis], held[axis] = shared_evenly(held[axis], times)
        times = len(held[axis]) // len(read[axis])
    reads = [(source, selecting(source, read))]
    return Step(selecting(node, held), reads, lambda x: op.repeat(x, times, axis))


def _tile(node: Node, wanted: Selection) -> Step:
    source, rank = node.args[0], len(shape_of(node))
    if len(shape_of(source)) != rank:
        return whole(node)
    times, held, read = [1, *[1] * rank, *map(int, node.attrs.repeats)][-rank:], {}, {}
    for axis in (axis for axis in wanted if not shape_of(node)[axis].symbols):
        period = extent(source, axis)
        copies, read[axis] = map(np.unique, divmod(wanted[axis], period))
        held[axis], times[axis] = (copies[:, None] * period + read[axis]).ravel(), len(copies)
    reads = [(source, selecting(source, read))]
    return Step(selecting(node, held), reads, lambda x: op.tile(x, times))


RULES: dict[str, Rule] = {
    **dict.fromkeys(RESHAPES, _reshape),
    "strided_slice": _slice,
    "split": _split,
    "item": _item,
    "concat": _concat,
    "repeat": _repeat,
    "tile": _tile,
}
