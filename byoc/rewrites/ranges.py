"""The bounds that operators put on their integer results, and the comparisons that those decide."""

import math
from typing import NamedTuple

import numpy as np

from ..patterns.graph.nodes import Graph, Node
from ..patterns.graph.views import VIEWS
from ..patterns.routing.users import INDICES

_MOVES = VIEWS | {"strided_slice", "gather_elements", "flip", "repeat", "tile"}
# Each as `a < b`: whether its operands change places, and whether it is the opposite.
_COMPARISONS = {
    "less": (False, False),
    "greater": (True, False),
    "greater_equal": (False, True),
    "less_equal": (True, True),
}


class Range(NamedTuple):
    """Both ends belong to it."""

    low: float = -math.inf
    high: float = math.inf


class Ranges:
    def __init__(self, graph: Graph) -> None:
        self._known: dict[Node, Range] = {}
        for node in graph.nodes:
            if node.dtype in (*INDICES, "bool"):
                self._known[node] = self._inferred(node)

    def of(self, node: Node, user: Node) -> Range:
        """Between two segments, a call may have written the tensor."""
        if isinstance(value := node.scalar(), int):
            return Range(value, value)
        return self._known.get(node, Range()) if node.segment == user.segment else Range()

    def decided(self, where: Node) -> bool | None:
        """Its condition, if that is the same for all elements."""
        low, high = self.of(where.args[0], where)
        return bool(low) if low == high else None

    def _inferred(self, node: Node) -> Range:
        op, args = node.op, [self.of(arg, node) for arg in node.args]
        if op in _MOVES or (op == "take" and node.attrs.mode != "nan"):
            return args[0]
        if op in _COMPARISONS:
            swaps, negates = _COMPARISONS[op]
            a, b = args[::-1] if swaps else args
            holds = True if a.high < b.low else False if a.low >= b.high else None
            return Range() if holds is None else Range(holds != negates, holds != negates)
        if op == "where":
            if (holds := self.decided(node)) is not None:
                return args[1 if holds else 2]
            return Range(min(args[1].low, args[2].low), max(args[1].high, args[2].high))
        return self._of_integers(node, args) if node.dtype in INDICES else Range()

    @staticmethod
    def _of_integers(node: Node, args: list[Range]) -> Range:
        op = node.op
        if op == "argsort" and node.shape:
            size = node.shape[int(node.attrs.axis)]
            return Range(0, math.inf if size.symbols else size.factor - 1)
        if op == "astype" and node.args[0].dtype in INDICES:
            limits: np.iinfo = np.iinfo(str(node.dtype))
            fits = limits.min <= args[0].low and args[0].high <= limits.max
            return args[0] if fits or node.dtype == "int64" else Range()
        if op in ("minimum", "maximum"):
            return Range(*map(min if op == "minimum" else max, *args))
        if op == "clip":
            return Range(*(max(min(x, high), low) for x, low, high in zip(*args, strict=True)))
        if op in ("floor_divide", "floor_mod") and args[1].low == args[1].high > 0:
            by = args[1].low
            quotients = (end if math.isinf(end) else end // by for end in args[0])
            return Range(0, by - 1) if op == "floor_mod" else Range(*quotients)
        return Range()
