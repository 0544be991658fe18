"""Finds how to split a body's weights.

A matmul whose weight is split by rows wants a piece of its operand, and that demand goes back
through the rules. If it reaches other matmuls as a piece of their columns, the two are a pair, and
one sum serves both. Any other matmul is split by columns and gathered, and a table by its rows.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ..patterns.graph.nodes import Node
from ..patterns.graph.walks import upstream
from . import rules
from .bodies import Body, Demands, Product
from .cuts import Cone
from .plans import Cut, Pieces, Plan, can_gather, term
from .selections import WHOLE, bytes_of, extent, selecting
from .steps import Read, tensors_of

# The smallest weights stay whole, as long as they add no more than this to a rank's share.
_SPARE = 0.05
_JOINS = ("concat", "scatter_elements")
_SMALL = "it is too small to be worth a collective"


class _Group(NamedTuple):
    """Products that share one cut. `rows` are summed, and `columns` are not.

    Those that are `passed` lie between the two, and have a matrix for each head.
    """

    rows: list[Product]
    columns: list[Product]
    cone: Cone
    cut: Cut
    is_pair: bool
    passed: Sequence[Product] = ()

    @property
    def nodes(self) -> list[Node]:
        return [product.node for product in (*self.rows, *self.columns, *self.passed)]

    @property
    def bytes(self) -> int:
        return sum(map(bytes_of, self.cone.stored))


def _last_first(nodes: Iterable[Node]) -> list[Node]:
    return sorted(nodes, key=lambda node: -node.index)


def _names(products: Iterable[Product]) -> str:
    return ", ".join(product.node.name for product in products)


class _Planner:
    def __init__(self, body: Body, count: int) -> None:
        self._body, self.plan = body, Plan(count)
        self._taken: set[Node] = set()
        self._cuts: dict[object, Cut | None] = {}
        self._order = {node: at for at, node in enumerate(body.stored)}
        self._blocked: dict[Node, str] = {}

    def _cone(
        self, rows: Sequence[Product], columns: Sequence[Product], between: Iterable[Node] | None
    ) -> Cone:
        """Without nodes `between` them, the columns are cut as the rows are."""
        known = self._body.products
        products = [*rows, *columns, *(known[node] for node in between or () if node in known)]

        def start(kept: np.ndarray) -> list[Read]:
            reads = [read for row in rows for read in term(row.node, kept).reads]
            return reads + [(c.node, {c.columns: kept}) for c in columns if between is None]

        nodes = {*(between or ()), *(c.node for c in columns)}.union(
            *(product.expression for product in products)
        )
        stored = sorted({n for p in products for n in p.stored}, key=self._order.__getitem__)
        size = extent(rows[0].weight, rows[0].inner) if rows else _width(columns[0])
        return Cone(size, start, _last_first(nodes), stored)

    def _best_cut(self, cone: Cone, in_runs: bool) -> Cut | None:
        if (key := (cone.form(), in_runs)) not in self._cuts:
            self._cuts[key] = cone.best_cut(self.plan.count, in_runs)
        return self._cuts[key]

    def _served(
        self, rows: Sequence[Product], passed: Sequence[Product]
    ) -> tuple[set[Node], list[Product]]:
        """The bindings that serve only these matmuls and the results, up to the products before."""
        body, found, products = self._body, {row.node for row in rows}, []
        between: set[Node] = set()
        pending = [(-rows[0].operand.index, id(rows[0].operand), rows[0].operand)]
        seen = {rows[0].operand}
        while pending:
            node = heapq.heappop(pending)[2]
            is_own = all(user in found or user in body.tail for user in body.users(node))
            if node.index < 0 or not is_own or node in self._taken:
                continue
            if node in body.products and body.products[node] not in passed:
                products += [body.products[node]] * (node.op == "matmul")
            elif rules.has_rule(node) and (node in body.states or not rules.is_state(node)):
                found.add(node)
                between.add(node)
                for source in set(tensors_of(node)) - seen:
                    seen.add(source)
                    heapq.heappush(pending, (-source.index, id(source), source))
        return between, products

    def _pair(self, rows: list[Product], passed: Sequence[Product] = ()) -> _Group | None:
        between, reached = self._served(rows, passed)
        if not reached:
            return None
        probe = self._cone(rows, reached, between).demands(np.arange(1))
        by_heads = [p for p in reached if not p.batches.isdisjoint(probe.wanted.get(p.node, WHOLE))]
        if by_heads and (longer := self._pair(rows, [*passed, *by_heads])):
            return longer
        columns = [p for p in reached if p.columns in probe.wanted.get(p.node, WHOLE)]
        mixing = [n for n, step in probe.steps.items() if probe.wanted[n] and not step.held]
        for product in (p for p in reached if p not in columns and mixing):
            self._blocked[product.node] = f"{mixing[0].name} ({mixing[0].op}) needs all its columns"
        if not columns:
            return None
        cone = self._cone(rows, columns, between)
        if (cut := self._best_cut(cone, in_runs=False)) is None:
            why = f"what {_names(rows)} sums over does not go into {self.plan.count} ranks"
            self._blocked |= {product.node: why for product in (*rows, *columns)}
            return None
        return _Group(rows, columns, cone, cut, True, passed)

    def pairs(self) -> list[_Group]:
        """Those that narrow most are tried first, since their sums are the smallest."""
        siblings: dict[tuple[Node, int], list[Product]] = defaultdict(list)
        for product in self._body.products.values():
            if product.node.op == "matmul":
                axis = rules.inner_axes(product.node)[1 - product.side]
                siblings[product.operand, axis].append(product)

        def merit(rows: list[Product]) -> tuple[float, int]:
            depth = extent(rows[0].weight, rows[0].inner)
            return depth / min(map(_width, rows)), rows[-1].node.index

        groups = []
        for rows in sorted(siblings.values(), key=merit, reverse=True):
            is_free = self._taken.isdisjoint(row.node for row in rows)
            if is_free and (group := self._pair(rows)):
                groups.append(group)
                self._taken.update(group.nodes)
        return sorted(groups, key=lambda group: group.rows[0].node.index)

    def loners(self) -> list[_Group]:
        """A table and the matmuls that are tied to it share a cut, and so a piece."""
        tied: dict[tuple[Node, int], list[Product]] = defaultdict(list)
        for node, product in self._body.products.items():
            if node not in self._taken:
                largest = max(product.stored, key=lambda n: (bytes_of(n), self._order[n]))
                size = (
                    extent(product.weight, product.inner) if node.op == "take" else _width(product)
                )
                tied[largest, size].append(product)
        groups = []
        for (_, size), products in tied.items():
            rows = [product for product in products if product.node.op == "take"]
            columns = [product for product in products if product.node.op != "take"]
            cone = self._cone(rows, columns, None)
            if cut := self._best_cut(cone, in_runs=True):
                groups.append(_Group(rows, columns, cone, cut, False))
            else:
                lines = "rows" if rows else "columns"
                why = f"its {size} {lines} do not go into {self.plan.count} ranks"
                self.plan.verdicts |= dict.fromkeys((p.node for p in products), why)
        return groups

    def worthwhile(self, groups: list[_Group]) -> list[_Group]:
        """Those of one size go together, so that all layers are treated alike."""
        spare = _SPARE * sum(map(bytes_of, self._body.stored)) / self.plan.count
        small = set()
        for size, number in sorted(Counter(group.bytes for group in groups).items()):
            if (spare := spare - size * number) >= 0:
                small.add(size)
        for group in (group for group in groups if group.bytes in small):
            self.plan.verdicts |= dict.fromkeys(group.nodes, _SMALL)
        return [group for group in groups if group.bytes not in small]

    def add_lone(self, group: _Group) -> None:
        self._add_rows(group, group.cut)
        for product in group.columns:
            node = product.node
            why = self._blocked.get(node, "no matmul behind it is its only user")
            self.plan.gather(node, [{product.columns: kept} for kept in group.cut], why)
            self.plan.verdicts[node] = "by columns, and gathered"

    def _add_rows(self, group: _Group, cut: Cut) -> None:
        self.plan.inside.update(group.cone.nodes)
        for row in group.rows:
            self.plan.terms[row.node], self.plan.verdicts[row.node] = cut, "by rows"

    def add_pairs(self, groups: list[_Group]) -> None:
        """The largest share goes to the rank that has least so far."""
        loads = np.zeros(self.plan.count)
        given: dict[frozenset[Node], Cut] = {}
        for group in groups:
            # Layers that share their weights must share the pieces.
            weights = frozenset(max(row.stored, key=bytes_of) for row in group.rows)
            if (cut := given.get(weights)) is None or sum(map(len, cut)) != group.cone.size:
                shares = sorted(group.cut, key=len, reverse=True)
                turns = np.argsort(np.argsort(loads, kind="stable"))
                is_even = len(shares[0]) == len(shares[-1])
                cut = given[weights] = group.cut if is_even else [shares[turn] for turn in turns]
                loads += [len(kept) / group.cone.size * group.bytes for kept in cut]
            self._add_rows(group, cut)
            for column in group.columns:
                self.plan.verdicts[column.node] = f"by columns, ahead of {_names(group.rows)}"
            for product in group.passed:
                self.plan.verdicts[product.node] = f"by heads, ahead of {_names(group.rows)}"
            self._hand_back(group, cut)

    def _hand_back(self, group: _Group, cut: Cut) -> None:
        """Plans for the caches, and for all else between a pair that the caller gets."""
        body, nodes = self._body, group.cone.nodes
        derived = {column.node for column in group.columns}
        for node in reversed(nodes):
            if not derived.isdisjoint(tensors_of(node)):
                derived.add(node)
        exits = [node for node in nodes if node in derived and node in body.returned]
        states = [node for node in nodes if node in body.states]
        ranks = [group.cone.demands(kept) for kept in cut] if exits or states else []
        for state in states:
            self.plan.states[state] = _wanted(ranks, state)
            new = body.states[state].args[1]
            ways = upstream([new], lambda node: tensors_of(node) if node in body.tail else [])
            self.plan.inside.update((ways & body.tail) - body.returned)
        for node in (_newest_part(node, derived) for node in exits):
            if can_gather(node, pieces := _wanted(ranks, node)):
                self.plan.gather(node, pieces, "the caller gets it, or a cache that it goes into")


def _width(product: Product) -> int:
    return extent(product.node, product.columns)


def _wanted(ranks: Sequence[Demands], node: Node) -> Pieces:
    return [selecting(node, demands.wanted.get(node, WHOLE)) for demands in ranks]


def _newest_part(node: Node, derived: set[Node]) -> Node:
    """What is added to a cache that every rank has, so that only this travels."""
    found = node
    while len(sources := [x for x in tensors_of(node) if x in derived]) == 1:
        if node.op in _JOINS and len(tensors_of(node)) > 1:
            found = sources[0]
        node = sources[0]
    return found


def planned(body: Body, count: int) -> Plan:
    planner = _Planner(body, count)
    groups = planner.worthwhile([*planner.pairs(), *planner.loners()])
    planner.add_pairs([group for group in groups if group.is_pair])
    for group in (group for group in groups if not group.is_pair):
        planner.add_lone(group)
    return planner.plan
