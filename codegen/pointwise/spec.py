"""The spec of a region that moves, combines and reduces elements."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from ..expr.dtypes import DTYPES
from ..expr.indices import Atom, Axis, Index, Within, guards_for
from ..expr.scalars import Epilogue
from ..expr.sizes import Shape, Size, product
from ..floor import Demand
from ..spec import Spec

# Each with the operator that combines two values.
REDUCTIONS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
ACCESSING = ("load", "store", "index", "inside")


@dataclass(frozen=True)
class Access:
    """A position in a tensor, or in none. A `Given` in it is that argument of its step."""

    tensor: int | None
    index: Index
    guards: tuple[Within, ...] = ()

    def parts(self) -> Iterator[Index]:
        for index in (self.index, *(guard.index for guard in self.guards)):
            yield from index.parts()

    def atoms(self) -> Iterator[Atom]:
        return (atom for part in self.parts() for atom, _ in part.terms)

    def axes(self) -> set[Axis]:
        return {atom for atom in self.atoms() if isinstance(atom, Axis)}

    def replaced(self, values: Mapping[Atom, Index]) -> "Access":
        guards = (
            new for g in self.guards for new in guards_for(g.index.replaced(values), g.extent)
        )
        index = self.index.replaced(values).plain()
        return Access(self.tensor, index, tuple(dict.fromkeys(guards)))


@dataclass(frozen=True)
class Program:
    """Steps that run at each point of the `kept` axes and of those of the `row`.

    Beside the scalar language's steps it has these. The first four have an access as their value.

    | step | what it is |
    |---|---|
    | `load` | the element, or zero where a guard fails |
    | `store` | writes its first argument; each element of a new tensor is written at one point |
    | `index`, `inside` | the index as an int64, and whether the guards hold |
    | `select` | its second argument where its first holds, else its third; bit for bit |
    | `checked` | its first argument, or the message of its value if its second does not hold |
    | those of REDUCTIONS | its argument over all points of the row |
    """

    kept: tuple[Axis, ...]
    row: tuple[Axis, ...]
    steps: Epilogue
    accesses: tuple[Access, ...]
    messages: tuple[str, ...]

    def access(self, step: int) -> Access:
        return self.accesses[int(self.steps[step].value)]

    def numbers_of(self, *ops: str) -> list[int]:
        return [number for number, step in enumerate(self.steps) if step.op in ops]

    def reductions_beside(self, number: int) -> list[int]:
        """A reduction, and another of its kind that lies behind as many others, if there is one."""
        depths: list[int] = []
        for step in self.steps:
            depths.append(max((depths[a] for a in step.args), default=0) + (step.op in REDUCTIONS))
        own = self.steps[number]
        alike = (n for n in self.numbers_of(own.op) if self.steps[n].dtype == own.dtype)
        level = [n for n in alike if depths[n] == depths[number]]
        first = level.index(number) // 2 * 2
        return level[first : first + 2]

    @property
    def stores_rows(self) -> bool:
        """Whether a result has an element for each point of the row."""
        return any(self.access(step).axes() & {*self.row} for step in self.numbers_of("store"))

    def touched(self, step: int) -> Size:
        """The most elements that a load or a store can reach."""
        is_look_up = len(self.steps[step].args) > (self.steps[step].op == "store")
        axes = (*self.kept, *self.row) if is_look_up else self.access(step).axes()
        return product(axis.extent for axis in axes)

    def describe(self) -> str:
        shown = set(self.numbers_of("store"))
        for number, step in reversed(list(enumerate(self.steps))):
            values = {"load": (), "store": step.args[:1]}.get(step.op, step.args)
            shown.update(values if number in shown else ())
        steps = [self.steps[number] for number in sorted(shown)]
        names = ["look-up" for step in steps if step.op == "load" and step.args]
        names += ("in place" for step in steps if step.op == "store" and step.args[1:])
        hidden = (*ACCESSING, "constant", "cast")
        names += (step.op.removeprefix("fast_") for step in steps if step.op not in hidden)
        kept, row = (product(axis.extent for axis in axes) for axes in (self.kept, self.row))
        size = f"{kept} rows of {row}" if self.row else f"{kept} elements"
        return f"{self.steps[-1].dtype}, {size}; {', '.join(dict.fromkeys(names)) or 'a copy'}"


@dataclass(frozen=True)
class PointwiseSpec(Spec):
    """Programs that share a launch. None reads what another writes, and one with a row is alone.

    No index that matters is larger than a tensor, or than one of the `spans`. `written` has each
    output that is an input written in place, with that input.
    """

    FIRST_FORMAT: ClassVar[int] = 2
    programs: tuple[Program, ...]
    spans: Shape
    written: tuple[tuple[int, int], ...] = ()

    def in_place(self) -> Mapping[int, int]:
        return dict(self.written)

    def demand(self, symbols: Sequence[int] = ()) -> Demand:
        """A slice or a look-up reads only a part of its tensor."""
        moved = [0] * len(self.tensors)
        for program in self.programs:
            for step in program.numbers_of("load", "store"):
                size = DTYPES[program.steps[step].dtype].bytes
                moved[program.access(step).tensor or 0] += (
                    program.touched(step).value(symbols) * size
                )
        return Demand(sum(map(min, moved, (t.byte_count(symbols) for t in self.tensors))))

    def describe(self) -> str:
        counts = Counter(program.describe() for program in self.programs)
        return " and ".join(
            f"{count} times " * (count > 1) + text for text, count in counts.items()
        )
