"""A piece of a tensor: for some of its axes, the positions that are kept.

Positions rise. Those of an open axis count within its static factor, which is taken to be
innermost: of `batch * 8` heads, [2, 3] are those two heads of every batch.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from tvm import DataType, ir, relax, sym
from tvm.relax import op

from ..codegen.expr.sizes import Shape
from ..patterns.graph.nodes import Node

Selection: TypeAlias = Mapping[int, np.ndarray]
WHOLE: Selection = {}
_MOST_SLICES = 4  # more runs than that are looked up


def shape_of(node: Node) -> Shape:
    """A split counts as the tensor that it cuts, and so does a cast that forgets the shape."""
    if node.shape is None and node.op in ("split", "match_cast"):
        return node.args[0].shape or ()
    return node.shape or ()


def extent(node: Node, axis: int) -> int:
    return shape_of(node)[axis].factor


def positions(node: Node, selection: Selection, axis: int) -> np.ndarray:
    return selection[axis] if axis in selection else np.arange(extent(node, axis))


def selecting(node: Node, selection: Selection) -> Selection:
    """Without the axes of which everything is kept."""
    return {axis: kept for axis, kept in selection.items() if len(kept) < extent(node, axis)}


def without(selection: Selection, *axes: int) -> Selection:
    return {axis: kept for axis, kept in selection.items() if axis not in axes}


def same(a: Selection, b: Selection) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(a[axis], b[axis]) for axis in a)


def covers(held: Selection, wanted: Selection) -> bool:
    return all(axis in wanted and np.isin(wanted[axis], held[axis]).all() for axis in held)


def hull(node: Node, a: Selection, b: Selection) -> Selection:
    """The smallest piece that holds both."""
    if same(a, b):
        return a
    return selecting(node, {axis: np.union1d(a[axis], b[axis]) for axis in a if axis in b})


def key_of(selection: Selection) -> tuple[tuple[int, bytes], ...]:
    return tuple((axis, selection[axis].astype(np.int64).tobytes()) for axis in sorted(selection))


def bytes_of(node: Node, selection: Selection = WHOLE) -> int:
    """With open sizes as 1."""
    if node.shape is None or node.dtype is None:
        return 0
    sizes = (len(selection[a]) if a in selection else s.at(1) for a, s in enumerate(node.shape))
    return math.prod(sizes) * DataType(node.dtype).itemsize


def _outer(node: Node, axis: int) -> Any:
    """How often an axis repeats its static factor."""
    return sym.Analyzer().simplify(node.ty.shape.values[axis] // extent(node, axis))


def sizes_of(node: Node, selection: Selection) -> list[Any]:
    """The piece's shape, for Relax."""
    sizes = list(node.ty.shape.values)
    for axis, kept in selection.items():
        sizes[axis] = _outer(node, axis) * len(kept) if shape_of(node)[axis].symbols else len(kept)
    return sizes


def reshaped(value: Any, sizes: Sequence[Any]) -> Any:
    """`op.reshape` would take a zero for the operand's own size."""
    return ir.Call("relax.reshape", [value, relax.ShapeExpr(list(sizes))])


def picked(value: Any, axis: int, places: np.ndarray) -> Any:
    """These places of a static axis."""
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    if len(runs) > _MOST_SLICES:
        return op.take(value, relax.const(places.astype(np.int32)), axis)
    slices = [op.strided_slice(value, [axis], [int(r[0])], [int(r[-1]) + 1]) for r in runs]
    return op.concat(slices, axis) if len(slices) > 1 else slices[0]


def narrowed(builder: Any, node: Node, value: Any, held: Selection, wanted: Selection) -> Any:
    """From the piece of `node` that `value` is, a piece within that."""
    for axis, kept in sorted(wanted.items()):
        present = positions(node, held, axis)
        if len(kept) == len(present):
            continue
        places, sizes = np.searchsorted(present, kept), sizes_of(node, held)
        held = {**held, axis: kept}
        if shape_of(node)[axis].symbols:
            sizes[axis : axis + 1] = _outer(node, axis), len(present)
            apart = builder.emit(reshaped(value, sizes))
            value = builder.emit(reshaped(picked(apart, axis + 1, places), sizes_of(node, held)))
        else:
            value = builder.emit(picked(value, axis, places))
    return value
