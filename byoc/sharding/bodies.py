"""What is known of one body before any plan: its weights, its products and what it gives back."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ..codegen.collective.reductions import REDUCIBLE
from ..patterns.graph.nodes import Graph, Node
from ..patterns.graph.views import VIEWS
from ..patterns.graph.walks import upstream
from . import rules
from .selections import WHOLE, Selection, bytes_of, hull, shape_of
from .steps import Step, tensors_of

_HEAVY = ("matmul", "nn.attention", "nn.attention_bias")
_MOVES = VIEWS | {
    "astype", "concat", "gather_elements", "item", "match_cast", "nn.pad", "scatter_elements",
    "split", "stack", "strided_slice",
}  # fmt: skip


class Product(NamedTuple):
    """A matmul of a weight, or a look-up in one. `side` is the weight's place among its operands.

    `expression` has the bindings that make the weight of the `stored` tensors.
    """

    node: Node
    side: int
    expression: frozenset[Node]
    stored: frozenset[Node]

    @property
    def weight(self) -> Node:
        return self.node.args[self.side]

    @property
    def operand(self) -> Node:
        return self.node.args[1 - self.side]

    @property
    def inner(self) -> int:
        """The weight's axis that the result is a sum over."""
        if self.node.op == "take":
            return rules.taken_axis(self.node) or 0
        return rules.inner_axes(self.node)[self.side]

    @property
    def columns(self) -> int:
        """The axis of a matmul's result that only its weight has."""
        rank = len(shape_of(self.node))
        return rank - 1 if self.side or len(shape_of(self.operand)) == 1 else rank - 2

    @property
    def batches(self) -> set[int]:
        """The axes of a matmul's result along which the weight has another matrix."""
        sizes, rank = shape_of(self.weight), len(shape_of(self.node))
        if len(shape_of(self.operand)) == 1:
            return set()
        return {rank - len(sizes) + axis for axis, size in enumerate(sizes[:-2]) if size.factor > 1}

    @property
    def bytes(self) -> int:
        return sum(map(bytes_of, self.stored))


def _is_static(node: Node) -> bool:
    return node.shape is not None and not any(size.symbols for size in node.shape)


def _opened(node: Node) -> Node:
    return _opened(node.args[0]) if node.op == "alias" else node


def _looks_up_matrices(node: Node) -> bool:
    return node.op == "take" and len(shape_of(node.args[0])) > 2 and rules.taken_axis(node) == 0


def can_look_up(take: Node) -> bool:
    """Whether each rank can look in its own rows of the table."""
    table, indices = take.args
    is_plain = rules.taken_axis(take) is not None and str(take.attrs.mode) != "nan"
    return is_plain and _is_static(table) and indices.op != "literal"


def _sources(node: Node) -> list[Node]:
    """Of a part of a weight. Which expert it is, is no part of it."""
    return tensors_of(node)[: 1 if _looks_up_matrices(node) else None]


class Body:
    """`weights` are the parameters that are weights, or None if the function does not say.

    With `writes`, the body's result ends in pairs of a tensor and its new value.
    """

    def __init__(self, graph: Graph, weights: Iterable[Any] | None, writes: bool) -> None:
        self.graph, self.result = graph, graph.node(graph.body.body)
        self.ending = Node("tuple", None, None, [self.result])  # its one user
        self.pairs: list[Node] = []
        if writes and (everything := _opened(self.result)).op == "tuple":
            self.pairs = list(map(_opened, _opened(everything.args[1]).args))
        roots = [node for node in graph.nodes if node.escapes or self.is_kept(node)]
        self.live = upstream(roots, tensors_of)
        self.nodes = [node for node in graph.nodes if node in self.live]
        self.parameters = self._guessed() if weights is None else set(map(graph.node, weights))
        self.made: set[Node] = set()  # the bindings that only prepare weights
        self.products = self._products()

    @staticmethod
    def is_kept(node: Node) -> bool:
        """Whether it may do more than give a tensor: have an effect, or define a size."""
        if node.op == "match_cast":
            return True
        is_pure = node.in_dataflow and (node.dtype is not None or node.op in ("tuple", "split"))
        return not (rules.has_rule(node) or is_pure) or "inplace" in node.op

    def users(self, node: Node) -> list[Node]:
        return [user for user in node.users if user in self.live]

    def _guessed(self) -> set[Node]:
        """The static parameters of which alone a matmul's right matrix is made."""
        found: set[Node] = set()
        for matmul in filter(rules.has_rule, self.graph.by_op.get("matmul", ())):
            base = right = matmul.args[1]
            while base.op in VIEWS and len(shape_of(base)) != 2:
                base = base.args[0]
            parts = upstream([right], lambda node: [] if node.op in _HEAVY else _sources(node))
            inputs = {part for part in parts if part.op == "input"}
            is_matrix = len(shape_of(base)) == 2 or any(map(_looks_up_matrices, parts))
            if (
                is_matrix
                and all(map(_is_static, inputs))
                and all(p.op not in _HEAVY for p in parts)
            ):
                found |= inputs
        return found

    def _products(self) -> dict[Node, Product]:
        made = self.made
        products = {}

        def is_weight(node: Node) -> bool:
            return node.op == "constant" or node in self.parameters or node in made

        for node in self.nodes:
            if not (rules.has_rule(node) or node.op == "arange") or rules.is_state(node):
                continue
            # Rows for an open number of positions are looked up in each call.
            is_look_up = node.op == "take" and not (_is_static(node) or _looks_up_matrices(node))
            if all(map(is_weight, _sources(node))) and not is_look_up:
                made.add(node)
            elif node.op in ("matmul", "take"):
                for side in (1, 0) if node.op == "matmul" else (0,):
                    if is_weight(weight := node.args[side]) and len(shape_of(weight)) > 1:
                        parts = upstream([weight], _sources)
                        product = Product(
                            node, side, frozenset(parts & made), frozenset(parts - made)
                        )
                        if self._can_split(product):
                            products[node] = product
        return products

    @staticmethod
    def _can_split(product: Product) -> bool:
        node, sizes = product.node, shape_of(product.weight)
        if node.op == "take":
            is_plain = can_look_up(node)
        else:
            inner = shape_of(product.operand)[rules.inner_axes(node)[1 - product.side]]
            is_plain = (
                not any(size.symbols for size in sizes[-2:]) and inner == sizes[product.inner]
            )
        return is_plain and node.dtype in REDUCIBLE and product.bytes > 0

    @functools.cached_property
    def stored(self) -> list[Node]:
        """The constants and the parameters that are weights, in the order of their first use."""
        leaves = (leaf for node in self.nodes for leaf in node.leaves())
        return list(dict.fromkeys(n for n in leaves if n.op == "constant" or n in self.parameters))

    @functools.cached_property
    def tail(self) -> set[Node]:
        """The bindings that only move values into the results."""
        found: set[Node] = set()
        for node in reversed(self.nodes):
            moves = node.op in ("tuple", "alias") or (node.op in _MOVES and rules.has_rule(node))
            if moves and found.issuperset(self.users(node)):
                found.add(node)
        return found

    @functools.cached_property
    def returned(self) -> set[Node]:
        """What the caller gets, and that part of the tail which leads to it."""

        def fields(node: Node) -> Iterable[Node]:
            if node in self.pairs and rules.is_state(_opened(node.args[0])):
                return []
            return node.args if node in self.tail or node.var is None else []

        return upstream([self.result], fields)

    @functools.cached_property
    def states(self) -> dict[Node, Node]:
        """Each tensor of the library's own that the caller does not see, with its pair."""
        pairs = ((pair.args[0], pair) for pair in self.pairs)
        return {n: pair for n, pair in pairs if rules.is_state(n) and n not in self.returned}


class Demands:
    """What is wanted of each node, gathered from the last binding to the first."""

    def __init__(self, wanted: Mapping[Node, Selection] | None = None) -> None:
        self.wanted = dict(wanted or {})
        self.steps: dict[Node, Step] = {}

    def ask(self, node: Node, piece: Selection = WHOLE) -> None:
        self.wanted[node] = hull(node, self.wanted.get(node, piece), piece)

    def take(self, node: Node, step: Step) -> None:
        self.steps[node] = step
        for source, piece in step.reads:
            self.ask(source, piece)
