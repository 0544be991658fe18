"""What all ranks agree on for one body. Only what is named here communicates."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from tvm import relax
from tvm.relax import op

from ..codegen.collective.spec import MOVABLE
from ..patterns.graph.nodes import Node
from . import rules
from .selections import WHOLE, Selection, extent, reshaped, same, shape_of
from .steps import Step, call_with

Cut: TypeAlias = list[np.ndarray]  # each rank's positions along one axis
Pieces: TypeAlias = list[Selection]  # each rank's


@dataclass
class Plan:
    count: int
    # The bindings of which a rank computes only what its users want.
    inside: set[Node] = field(default_factory=set)
    # The matmuls and look-ups of which each rank has a term, with the cut of what they sum over.
    terms: dict[Node, Cut] = field(default_factory=dict)
    # Where terms are added up. One that also has `pieces` is scattered.
    sums: set[Node] = field(default_factory=set)
    unsummed: set[Node] = field(default_factory=set)  # those, and all on the way to them
    # Pieces that are settled, and those of them that are put together again.
    pieces: dict[Node, Pieces] = field(default_factory=dict)
    gathers: set[Node] = field(default_factory=set)
    # The library's own tensors of which each rank keeps a piece.
    states: dict[Node, Pieces] = field(default_factory=dict)
    # For the report: how a product is split or why it is not, and why a collective is as it is.
    verdicts: dict[Node, str] = field(default_factory=dict)
    notes: dict[Node, str] = field(default_factory=dict)

    def gather(self, node: Node, pieces: Pieces, note: str) -> None:
        self.inside.add(node)
        self.gathers.add(node)
        self.pieces[node], self.notes[node] = pieces, note


def term(node: Node, kept: np.ndarray) -> Step:
    """One rank's share of a matmul's or a look-up's sum."""
    if node.op == "take":
        return _looked_up(node, kept)
    reads = [(x, {axis: kept}) for x, axis in zip(node.args, rules.inner_axes(node), strict=True)]
    return Step(WHOLE, reads, lambda *values: call_with(node, *values))


def _looked_up(node: Node, rows: np.ndarray) -> Step:
    """Zeros for the rows of other ranks. `rows` are neighbours."""
    (table, indices), axis = node.args, rules.taken_axis(node) or 0

    def build(piece: Any, given: Any) -> Any:
        first, zero, last = (relax.const(int(n), "int64") for n in (rows[0], 0, len(rows) - 1))
        # This checks, clips or wraps each index, as the whole table would.
        every = op.arange(0, extent(table, axis), 1, "int64")
        place = op.take(every, given, 0, str(node.attrs.mode)) - first
        near = op.minimum(op.maximum(place, zero), last)
        sizes = [*given.ty.shape.values, *[1] * (len(shape_of(table)) - axis - 1)]
        nothing = relax.const(np.zeros((), node.dtype), node.dtype)
        return op.where(reshaped(op.equal(place, near), sizes), op.take(piece, near, axis), nothing)

    return Step(WHOLE, [(table, {axis: rows}), (indices, WHOLE)], build)


def follows(node: Node, pieces: Pieces, known: Mapping[Node, Pieces]) -> bool:
    """Whether each rank can compute its piece of `node` from just its pieces of those `known`."""
    for rank, piece in enumerate(pieces):
        step = rules.step_for(node, piece)
        reads = ((read, known[source][rank]) for source, read in step.reads if source in known)
        if not same(step.held, piece) or not all(same(*both) for both in reads):
            return False
    return True


def can_gather(node: Node, pieces: Pieces) -> bool:
    """Whether they are cut along one axis, and together are all of it."""
    axes = {tuple(piece) for piece in pieces}
    if (
        node.shape is None
        or node.dtype not in MOVABLE
        or len(axes) > 1
        or len(only := axes.pop()) != 1
    ):
        return False
    covered = np.unique(np.concatenate([piece[only[0]] for piece in pieces]))
    return len(covered) == extent(node, only[0])
