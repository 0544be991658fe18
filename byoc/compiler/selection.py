"""Chooses the regions of one body: which entry gets which bindings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

from ..codegen.errors import Cause
from ..codegen.pointwise.spec import PointwiseSpec
from ..patterns.attention.joining import with_prologue
from ..patterns.entry import PatternRegistryEntry
from ..patterns.gemm.entries import PACKED
from ..patterns.graph.nodes import Graph, Node
from ..patterns.match import Match, Rejection
from ..patterns.region import Region, is_stored
from ..patterns.rules import Rules

_NO_OPERATION = ("alias", "match_cast", "scope")
_PACKED = "call_pure_packed"  # the graph files the calls of `byoc.ccl` under their kinds instead


@dataclass
class Selection:
    """`regions` by the index of the binding whose place their call takes."""

    regions: dict[int, Region] = field(default_factory=dict)
    attrs: dict[Region, dict[str, Any]] = field(default_factory=dict)
    rejections: dict[Node, list[tuple[str, Rejection]]] = field(default_factory=dict)


class Body(NamedTuple):
    function: str
    graph: Graph
    selection: Selection


class _Claim(NamedTuple):
    """A match that is its entry's, and grows once the entries ranked above `rank` have chosen."""

    entry: PatternRegistryEntry
    match: Match
    rank: int


class _Chooser:
    def __init__(self, graph: Graph, rules: Rules) -> None:
        self.selection = Selection()
        self._graph, self._rules = graph, rules
        self._claims: list[_Claim] = []
        self._claimed: set[Node] = set()

    def choose(self, entry: PatternRegistryEntry) -> None:
        if (rank := self._rules.registry.places.get(entry.name)) is not None:
            self.grow_claims(rank)
        backward = self._rules.goes_backward(entry)
        for root in _candidates(self._graph, entry, backward or not self._rules.grows(entry)):
            # What regions have copied may still be needed as a tensor.
            is_free = root.owner is None and (not root.copied or (backward and is_stored(root)))
            if not is_free or root in self._claimed or root.op in _NO_OPERATION:
                continue
            match = self._rules.match(entry, self._graph, root)
            if match is None or (region := self._offer(entry, match)) is None:
                continue
            # Grown now, it would take the views that attention reads and writes through.
            if rank is None and (its_family := self._rules.rank_of(region)) is not None:
                self._claims.append(_Claim(entry, match, its_family))
                self._claimed.update(set(match.nodes).intersection(region.core))
            else:
                self._take(entry, match, region)

    def grow_claims(self, rank: int) -> None:
        due = [claim for claim in self._claims if claim.rank >= rank]
        self._claims = [claim for claim in self._claims if claim.rank < rank]
        for entry, match, _ in due:
            self._claimed.difference_update(match.nodes)
            if (region := self._offer(entry, match)) is not None:
                self._take(entry, match, region)

    def _offer(self, entry: PatternRegistryEntry, match: Match) -> Region | None:
        verdict = self._rules.offer(entry, match)
        if isinstance(verdict, Region):
            if not self._claimed.isdisjoint(verdict.nodes):
                return None
            if (veto := self._rules.veto(verdict)) is None:
                return verdict
            verdict = veto
        if verdict.cause != Cause.OTHER_FORM:
            self.selection.rejections.setdefault(match.root, []).append((entry.name, verdict))
        return None

    def _take(self, entry: PatternRegistryEntry, match: Match, region: Region) -> None:
        refused = self.selection.rejections.get(match.root, [])
        lost = (pair for pair in refused if match.root.communicates or pair[0] == PACKED)
        region.notes += [f"no {name}: {why.reason}" for name, why in lost]
        if entry.attrs_getter:
            self.selection.attrs[region] = dict(entry.attrs_getter(match.annotated_expr))
        _commit(region, self.selection)


def is_general(region: object) -> bool:
    """Whether it takes any operators. Why no better entry took them is then worth knowing."""
    return isinstance(region, Region) and isinstance(region.spec, PointwiseSpec)


def select(graph: Graph, entries: Sequence[PatternRegistryEntry], rules: Rules) -> Selection:
    """Earlier entries choose first."""
    chooser = _Chooser(graph, rules)
    for entry in entries:
        chooser.choose(entry)
    chooser.grow_claims(0)
    selection = chooser.selection
    _join_prologues(graph, selection, rules)
    left = {
        node: why
        for node, why in selection.rejections.items()
        if node.owner is None or is_general(node.owner)
    }
    selection.rejections = dict(sorted(left.items(), key=lambda item: item[0].index))
    return selection


def _join_prologues(graph: Graph, selection: Selection, rules: Rules) -> None:
    """At the end, so that they take no step from the epilogue of a matmul."""
    for region in list(selection.regions.values()):
        joined, parts = with_prologue(region, graph)
        if parts and not any(map(selection.attrs.get, parts)) and rules.veto(joined) is None:
            for part in parts:
                del selection.regions[cast(int, part.place)]
                for node in part.copies:
                    node.copied = tuple(other for other in node.copied if other is not part)
            _commit(joined, selection)


def _candidates(graph: Graph, entry: PatternRegistryEntry, backward: bool) -> list[Node]:
    """A region that grows starts at its first binding; a pattern's longest match is at its last."""
    ops = entry.root_ops
    nodes = graph.nodes if ops is None else [node for op in ops for node in graph.by_op[op]]
    if ops and _PACKED in ops:
        nodes = list({*nodes, *graph.collectives})
    return sorted(nodes, key=lambda node: node.index, reverse=backward)


def _commit(region: Region, selection: Selection) -> None:
    place = region.place
    assert place is not None
    selection.regions[place] = region
    for node in region.core:
        node.owner = region
        node.ready_at, node.reads_at = place, min(node.reads_at, place) if node.copied else place
    for node in region.copies:
        node.copied += (region,)
        node.reads_at = min(node.reads_at, place)
