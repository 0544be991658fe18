"""Builds a region's steps by asking each operator for its value at a place."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.dtypes import DTYPES, is_narrow_float
from ...codegen.expr.indices import Atom, Axis, Given, Index, Within, flattened, guards_for
from ...codegen.expr.operators import OPERATORS, Trait
from ...codegen.expr.scalars import EpilogueBuilder, convert
from ...codegen.expr.sizes import ONE, Shape, Size, product
from ...codegen.pointwise.spec import Access
from ..graph.nodes import Node
from ..region import Region, TensorTable, known_shape

ROW = -1  # the number of the axis that reductions run over
_MOST_STEPS = 1000
_EXACT = ("cast", "constant", "load", "select")


class Stuck(Unsupported):
    """The region may do without `node`."""

    def __init__(self, node: Node, why: Unsupported) -> None:
        super().__init__(str(why), why.cause)
        self.node = node


class Place(NamedTuple):
    """An index for each axis. It may lie outside the tensor where a guard fails."""

    at: tuple[Index, ...]
    guards: tuple[Within, ...] = ()

    def to(self, at: Sequence[Index]) -> "Place":
        return Place(tuple(at), self.guards)

    def along(self, axis: int, index: Index) -> "Place":
        return self.to([*self.at[:axis], index, *self.at[axis + 1 :]])


def whole_place(shape: Shape) -> tuple[list[Axis], Place]:
    """An axis for each size, and the place that runs over them."""
    axes = [Axis(number, size) for number, size in enumerate(shape)]
    return axes, Place(tuple(Index() if axis.extent == ONE else Index.of(axis) for axis in axes))


class Reduced(NamedTuple):
    """A reduction: where it is asked for, and how many results it has."""

    node: Node
    at: tuple[Index, ...]
    results: Size


Rule = Callable[["ProgramBuilder", Node, Place], int]


def dtype_of(node: Node) -> str:
    if node.dtype is None or node.dtype not in DTYPES:
        raise Unsupported(
            f"no kernel takes {node.name}'s dtype, {node.dtype or 'which is unknown'}", Cause.DTYPE
        )
    return node.dtype


def kind_of(node: Node) -> str:
    return DTYPES[dtype_of(node)].computes_as


def size_of(literal: Node) -> Size:
    if literal.size is not None:
        return literal.size
    if not isinstance(value := literal.scalar(), int):
        raise Unsupported("one of its numbers is known only at run time", Cause.RUN_TIME_VALUE)
    return Size(value)


def broadcast_place(place: Place, own: Shape, wanted: Shape) -> Place:
    """In a tensor of the shape `own`, for a place in its broadcast."""
    at = []
    for size, whole, index in zip(own[::-1], wanted[::-1], place.at[::-1], strict=False):
        if size not in (whole, ONE):
            raise Unsupported(
                "two sizes of a broadcast cannot be shown to be equal", Cause.SYMBOLIC_SIZE
            )
        at.append(Index() if size == ONE else index)
    return place.to(at[::-1])


class ProgramBuilder(EpilogueBuilder):
    """Each operator's result is rounded to its type. Here, a `Given` has its step's number."""

    def __init__(self, region: Region, table: TensorTable, rules: Mapping[str, Rule]) -> None:
        super().__init__()
        self.accesses: dict[Access, int] = {}
        self.messages: dict[str, int] = {}
        self.spans: dict[Size, None] = {}
        self.row: Axis | None = None
        self.reduced: list[Reduced] = []
        self.values: dict[Node, dict[Place, int]] = {node: {} for node in region.nodes}
        self._table, self._rules = table, rules

    def value(self, node: Node, place: Place) -> int:
        if node not in self.values:
            if node.op == "constant" and (number := node.scalar()) is not None:
                return self.constant(number, dtype_of(node))
            index = flattened(place.at, known_shape(node))
            return self.accessing(
                "load", dtype_of(node), self._table.enter(node), index, place.guards
            )
        if place not in self.values[node]:
            self.values[node][place] = self._computed(node, place)
        return self.values[node][place]

    def _computed(self, node: Node, place: Place) -> int:
        try:
            if node.op not in self._rules:
                raise Unsupported(f"no pointwise kernel computes {node.op}")
            if len(self.steps) > _MOST_STEPS:
                raise Unsupported(f"a kernel has at most {_MOST_STEPS} steps", Cause.TOO_LARGE)
            dtype, step = dtype_of(node), self._rules[node.op](self, node, place)
        except Stuck:
            raise
        except Unsupported as why:
            raise Stuck(node, why) from None
        made = self.steps[step].op
        is_exact = made in _EXACT or (made in OPERATORS and Trait.PICKS in OPERATORS[made].traits)
        return self.add("cast", dtype, step) if is_narrow_float(dtype) and not is_exact else step

    def broadcast(self, arg: Node, user: Node, place: Place) -> int:
        """`arg` where `user`, which may be larger, reads it."""
        return self.value(arg, broadcast_place(place, known_shape(arg), known_shape(user)))

    def accessing(
        self, op: str, dtype: str, tensor: int | None, index: Index, guards: Sequence[Within] = (),
        first: Sequence[int] = (),
    ) -> int:  # fmt: skip
        """The step's arguments are `first`, and then those that its index takes."""
        access = Access(tensor, index.plain(), tuple(guards))
        givens = dict.fromkeys(atom for atom in access.atoms() if isinstance(atom, Given))
        places: dict[Atom, Index] = {
            given: Index.of(replace(given, number=at))
            for at, given in enumerate(givens, len(first))
        }
        number = self.accesses.setdefault(access.replaced(places), len(self.accesses))
        return self.add(op, dtype, *first, *(given.number for given in givens), value=number)

    def store(self, node: Node, place: Place) -> int:
        return self.stored(node, self.value(node, place), flattened(place.at, known_shape(node)))

    def stored(self, node: Node, step: int, index: Index) -> int:
        return self.accessing("store", dtype_of(node), self._table.enter(node), index, (), [step])

    def index(self, index: Index | Size) -> int:
        """As an int64. With axes in it, it must not be negative."""
        index = Index() + index
        if not (index.terms or index.offset.symbols):
            return self.constant(index.offset.factor, "int64")
        return self.accessing("index", "int64", None, index)

    def inside(self, guards: Sequence[Within]) -> int:
        return self.accessing("inside", "bool", None, Index(), guards)

    def guarded(self, place: Place, index: Index, extent: Size) -> tuple[Place, tuple[Within, ...]]:
        """The place, for use only where the index lies within the extent; and that test."""
        guards = guards_for(index, extent)
        return Place(place.at, tuple(dict.fromkeys((*place.guards, *guards)))), guards

    def select(self, guards: Sequence[Within], inside: int, outside: int) -> int:
        if not guards:
            return inside
        return self.add("select", self.steps[inside].dtype, self.inside(guards), inside, outside)

    def checked(self, step: int, place: Place, extent: Size, message: str) -> Index:
        """An int64 as an index. It is an error unless it lies within the extent."""
        above = self.add("greater_equal", "bool", step, self.constant(0, "int64"))
        holds = self.add(
            "logical_and", "bool", above, self.add("less", "bool", step, self.index(extent))
        )
        if place.guards:
            masked = self.add("logical_not", "bool", self.inside(place.guards))
            holds = self.add("logical_or", "bool", holds, masked)
        number = self.messages.setdefault(message, len(self.messages))
        return Index.of(Given(self.add("checked", "int64", step, holds, value=number), extent))

    def row_for(
        self, node: Node, at: Sequence[Index], place: Place, kept: Shape, row: Shape
    ) -> Index:
        """The position in the row, for a reduction whose result is wanted at `at`."""
        if (count := product(row)) == ONE:
            return Index()
        atoms = (atom for index in at for atom in index.atoms())
        if place.guards or any(isinstance(a, Given) or a == self.row for a in atoms):
            raise Unsupported("a kernel reduces one row for each of its results")
        if self.row not in (None, Axis(ROW, count)):
            raise Unsupported("a kernel's reductions have rows of one length")
        self.row = Axis(ROW, count)
        self.reduced.append(Reduced(node, tuple(at), product(kept)))
        return Index.of(self.row)

    def cast(self, step: int, dtype: str) -> int:
        if (own := self.steps[step]).dtype == dtype:
            return step
        if own.op == "constant":
            return self.number(np.asarray(own.value, DTYPES[own.dtype].numpy), dtype)
        return self.add("cast", dtype, step)

    def number(self, value: object, dtype: str) -> int:
        with np.errstate(all="ignore"):
            return self.constant(convert(value, dtype).item(), dtype)

    def literal(self, node: Node, dtype: str) -> int:
        if (value := node.scalar()) is None:
            return self.cast(self.index(size_of(node)), dtype)
        if DTYPES[dtype].computes_as in ("int", "long"):
            limits: np.iinfo = np.iinfo(dtype)
            if not limits.min <= value <= limits.max:
                raise Unsupported(f"{value} does not fit in {dtype}")
        return self.number(value, dtype)
