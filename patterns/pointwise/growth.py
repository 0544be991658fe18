"""Grows a region backward from its result, through all that it can compute on the way."""

import heapq
import math
from collections.abc import Container, Iterable, Iterator

from ...codegen.errors import Unsupported
from ...codegen.expr.dtypes import CODES, DTYPES
from ...codegen.expr.operators import OPERATORS, Operator, by_relax_name
from ...codegen.expr.sizes import product
from ...codegen.pointwise.schedule import TYPICAL_SIZE
from ..graph.nodes import Graph, Node
from ..graph.views import RESHAPES, VIEWS
from ..placement import place_of
from ..region import Region, readers
from . import arithmetic, moves, pools, resizes
from .lowering import REDUCING, RULES, lowered_once
from .needs import Needs
from .program import Stuck
from .writes import WRITE, deadlines

GLUE = ("split", "tuple")  # they have no value of their own
_MOST_NODES, _MOST_INPUTS, _MOST_PLACES = 96, 200, 16
# What a card computes in the time of a launch, and for an element in the time that it is moved.
_INSTRUCTIONS_OF_A_LAUNCH, _INSTRUCTIONS_OF_A_MOVE = 5e7, 16
_UNFOLDED = VIEWS | arithmetic.FILLS | {"arange"}  # cheaper to compute than to read as constants
_COPIED = _UNFOLDED | {*GLUE, "item", "strided_slice", "flip"}
_IN_PLACE = (arithmetic.RULES.keys() | RESHAPES | {*GLUE} | REDUCING.keys()) - pools.RULES.keys()
_PARTIAL = moves.PARTIAL | resizes.RULES.keys()
# The ways from the result to a node, each with the number of elements that it computes there.
Ways = dict[tuple[Node, ...], int]


def _count(node: Node) -> int:
    shape = node.args[1].shape if node.op == WRITE else node.shape
    return product(shape or ()).at(TYPICAL_SIZE)


def is_computable(node: Node) -> bool:
    if node.op in GLUE:
        return node.var is not None and not node.escapes
    if node.op == "item" and node.args[0].op != "split":
        return False
    return node.op in RULES and node.shape is not None and node.dtype in DTYPES


def _is_copied(node: Node) -> bool:
    """Whether each of its readers had better compute it than read it."""
    if node.op == "astype" and node.args[0].dtype in DTYPES:
        return DTYPES[str(node.dtype)].bytes >= DTYPES[str(node.args[0].dtype)].bytes
    is_a_position = node.op in ("add", "subtract") and node.dtype == "int64" and _count(node) <= 64
    return node.op in _COPIED or is_a_position


def _instructions(node: Node) -> int:
    row = OPERATORS.get(by_relax_name().get(node.op, ""))
    return row.instructions if isinstance(row, Operator) else node.op not in _COPIED


def _taps(node: Node) -> int:
    """How many elements of its operand one result reads, where the results overlap."""
    if node.op in pools.RULES:
        return math.prod(map(int, getattr(node.attrs, "pool_size", ())))
    return resizes.taps_of(node) if node.op in resizes.RULES else 1


class _Growth:
    def __init__(self, root: Node, graph: Graph, reduces: bool, barred: Container[Node]) -> None:
        self.core, self.copies, self.outputs = [root], list[Node](), [root]
        self._root, self._reduces, self._barred = root, reduces, barred
        self._needs, self._deadlines = Needs.of(graph), deadlines(graph)
        self._ways: dict[Node, Ways] = {root: {(): _count(root)}}
        self._whole = {root}  # of which every element is computed
        self._spare = _INSTRUCTIONS_OF_A_LAUNCH + _INSTRUCTIONS_OF_A_MOVE * _count(root)
        seen, pending = {root}, [(0, root)]
        while pending and len(self._ways) < _MOST_NODES:
            _, node = heapq.heappop(pending)
            fresh = [leaf for leaf in dict.fromkeys(node.leaves()) if leaf not in seen]
            if node is root or (len(seen) + len(fresh) <= _MOST_INPUTS and self._joins(node)):
                seen.update(fresh)
                for leaf in (leaf for leaf in fresh if leaf.index >= 0):
                    heapq.heappush(pending, (-leaf.index, leaf))

    def _ways_to(self, node: Node, users: list[Node]) -> Ways:
        ways: Ways = {}
        for user in users:
            for way, count in self._ways[user].items():
                own = way if user.op in _IN_PLACE else (*way, user)
                count = max(count * _taps(user), _count(node) * (user.op in REDUCING))
                ways[own] = max(count, ways.get(own, 0))
        return ways

    def _can_be_stored(self, node: Node, ways: Ways) -> bool:
        others = (user for user in node.users if user not in self.core or user.copied)
        return (
            () in ways
            and node.shape is not None
            and not node.copied
            and all(user.reads_at > self._root.index for user in others)
            and any(inner.op not in RESHAPES for inner in self.core)
        )

    def _is_a_scale(self, node: Node) -> bool:
        """Of the codes that the region makes. Their matmul reads it from memory."""
        is_cast = self._reduces and self._root.dtype in CODES and node.op == "astype"
        return is_cast and any(region for _, region in readers(node))

    def _joins(self, node: Node) -> bool:
        is_free = node.owner is None and node.segment == self._root.segment
        if not (is_free and is_computable(node)) or node in self._barred:
            return False
        if self._deadlines.get(node, math.inf) < self._root.index:
            return False
        if node.op in REDUCING and not self._reduces:
            return False
        if node in self._needs.constant and node.op not in _UNFOLDED:
            return False
        users = [user for user in node.users if user in self._ways]
        is_whole = any(
            user in self._whole and not (user.op in _PARTIAL and user.args[0] is node)
            for user in users
        )
        ways = self._ways_to(node, users)
        # A reduction's result, and what follows from it alone, is computed once for each row.
        repeated = 0 if self._reduces and () in ways else max(sum(ways.values()) - _count(node), 0)
        cost = repeated * _instructions(node)
        if cost > self._spare or len(ways) > _MOST_PLACES:
            return False
        if moves.checks_indices(node) and not is_whole:
            return False
        is_own = not (node.escapes or node.copied)
        if is_own and all(user in self.core and not user.copied for user in node.users):
            self.core.append(node)
        elif _is_copied(node) and not (self._is_a_scale(node) and self._can_be_stored(node, ways)):
            self.copies.append(node)
        elif self._can_be_stored(node, ways):
            self.core.append(node)
            self.outputs.append(node)
        else:
            return False
        self._ways[node], self._spare = ways, self._spare - cost
        self._whole.update([node] * is_whole)
        return True


def grown(
    name: str, root: Node, graph: Graph, reduces: bool, without: Iterable[Node] = ()
) -> Region:
    """The largest region that ends in `root`. It raises Unsupported if there is none."""
    barred = set(without)
    while True:
        growth = _Growth(root, graph, reduces, barred)
        region = Region(name, growth.core[::-1], growth.outputs[::-1], growth.copies[::-1])
        try:
            region.place = place_of(region, graph)
            return lowered_once(region, graph)
        except Stuck as stuck:
            if stuck.node is root:
                raise
            culprits = [stuck.node]
        except Unsupported:
            if not (culprits := [n for n in region.nodes[:-1] if n.op not in GLUE]):
                raise
            culprits = culprits[: -(-len(culprits) // 2)]
        barred.update(culprits)


def _follows(user: Node, anchor: Node) -> bool:
    """Whether it may come behind the reduction, in the same kernel."""
    if user.owner is not None or user.copied or user.segment != anchor.segment:
        return False
    if user.op not in _IN_PLACE or user.op in (*GLUE, *REDUCING) or not is_computable(user):
        return False
    return _count(user) in (_count(anchor), _count(anchor.args[0]))


def ends_behind(anchor: Node) -> Iterator[Node]:
    """The bindings in which all that may follow a reduction has come together, the last first."""
    ends, seen, pending = [], {anchor}, [(anchor.index, anchor)]
    while pending and len(seen) < _MOST_NODES // 2:
        _, node = heapq.heappop(pending)
        if not pending:
            ends.append(node)
        for user in {user for user in node.users if _follows(user, anchor)} - seen:
            seen.add(user)
            heapq.heappush(pending, (user.index, user))
    return reversed(ends)
