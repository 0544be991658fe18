"""Spells a plan's collectives. Their tensors have the same shape on every rank."""

import math
from typing import Any, NamedTuple

import numpy as np
from tvm.relax import op

from .. import ccl
from ..patterns.graph.nodes import Node
from .plans import Pieces
from .scattering import own_rows
from .selections import extent, picked, reshaped, same, shape_of, sizes_of


class Exchange(NamedTuple):
    """`sizes` are those of the whole tensor that is summed or gathered."""

    kind: str
    sizes: list[Any]
    value: Any


def _rows(node: Node) -> list[int]:
    *outer, width = (size.factor for size in shape_of(node))
    return [math.prod(outer), width]


def summed(builder: Any, node: Node, term: Any, pieces: Pieces | None, rank: int) -> Exchange:
    sizes = list(node.ty.shape.values)
    if pieces is None:
        return Exchange("all_reduce", sizes, ccl.all_reduce(term))
    # A reshape between a matmul and its collective would part them.
    is_along_first = all(set(piece) == {0} for piece in pieces)
    rows = term if is_along_first else builder.emit(reshaped(term, _rows(node)))
    own = builder.emit(ccl.reduce_scatter(rows, len(pieces)))
    return Exchange("reduce_scatter", sizes, reshaped(own, sizes_of(node, pieces[rank])))


def gathered(builder: Any, node: Node, piece: Any, pieces: Pieces, rank: int) -> Exchange:
    """Short pieces are padded, and of a position that several ranks have, the first counts."""
    count, sizes = len(pieces), list(node.ty.shape.values)
    if (rows := own_rows(node, count)) and all(map(same, rows, pieces)):
        height, width = _rows(node)
        everything = ccl.all_gather(builder.emit(reshaped(piece, [height // count, width])), count)
        return Exchange("all_gather", sizes, reshaped(everything, sizes))
    (axis,) = pieces[0]
    longest = max(len(piece[axis]) for piece in pieces)
    # An open axis is taken apart, and its static factor is what the pieces lie along.
    outer = sizes_of(node, {axis: np.arange(1)})[: axis + bool(shape_of(node)[axis].symbols)]
    inner, at, own = sizes[axis + 1 :], len(outer), len(pieces[rank][axis])
    piece = builder.emit(reshaped(piece, [1, *outer, own, *inner]))
    if own < longest:
        zeros = op.zeros([1, *outer, longest - own, *inner], node.dtype)
        piece = builder.emit(op.concat([piece, zeros], at + 1))
    order = [*range(1, at + 1), 0, *range(at + 1, at + 2 + len(inner))]
    padded = [*outer, count * longest, *inner]
    joined = builder.emit(reshaped(op.permute_dims(ccl.all_gather(piece, count), order), padded))
    places = np.empty(extent(node, axis), np.int64)
    for number in reversed(range(count)):
        kept = pieces[number][axis]
        places[kept] = number * longest + np.arange(len(kept))
    if not np.array_equal(places, np.arange(count * longest)):
        joined = picked(joined, at, places)
    return Exchange("all_gather", padded, reshaped(joined, sizes))
