"""Unrolls a weight's program over a run of neighbours along K, which one thread decodes.

The place in the run is then a constant, so shifts and choices fold, and a scale is one step.
"""

import itertools
import operator
from collections.abc import Callable

import numpy as np

from ...expr import scalars
from ...expr.dtypes import DTYPES, epsilon
from ...expr.indices import Axis, Index
from ...expr.operators import OPERATORS
from ...expr.scalars import EpilogueBuilder, Step
from ...expr.sizes import static
from ...pointwise.spec import ACCESSING, Access, Program

Range = tuple[int, int]
# Each takes its least and its greatest value at the ends of its operands' ranges.
_MONOTONIC: dict[str, Callable[..., int]] = {
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul,
    "minimum": min, "maximum": max, "less": operator.lt, "greater_equal": operator.ge,
    "less_equal": operator.le, "logical_and": min, "logical_or": max, "cast": int,
    "checked": lambda value, _: value, "select": lambda holds, a, b: a if holds else b,
}  # fmt: skip


def whole_numbers(dtype: str) -> Range:
    """The range in which the type has every whole number."""
    if DTYPES[dtype].computes_as == "float":
        most = int(2 / epsilon(dtype))
        return -most, most
    return (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def fits(found: Range | None, dtype: str, plus: int = 0) -> bool:
    least, most = whole_numbers(dtype)
    return found is not None and least <= found[0] + plus and found[1] + plus <= most


class Run(EpilogueBuilder):
    """`results` are the steps of the weights at `line` and at `run * length + 0, 1...`

    `ranges` has the steps that are known to be whole numbers and neither wrap nor round.
    """

    def __init__(self, program: Program, length: int) -> None:
        super().__init__()
        self.line, depth = program.kept
        self.run = Axis(2, static(depth.extent.factor // length))
        self.messages, self.dtype = program.messages, program.steps[-1].dtype
        self.ranges: dict[int, Range] = {}
        self.accesses: list[Access] = []
        self.results: list[int] = []
        for place in range(length):
            index = Index.of(self.run) * static(length) + static(place)
            accesses = [access.replaced({depth: index}) for access in program.accesses]
            numbers: list[int] = []
            for step in program.steps[:-1]:
                args = [numbers[arg] for arg in step.args]
                if step.op in ACCESSING:
                    numbers.append(self._accessing(step, accesses[int(step.value)], args))
                else:
                    numbers.append(self._folded(step.op, step.dtype, args, step.value))
            self.results.append(numbers[program.steps[-1].args[0]])

    def needed(self) -> list[int]:
        found = set(self.results)
        for number in range(len(self.steps) - 1, -1, -1):
            found.update(self.steps[number].args if number in found else ())
        return sorted(found)

    def access(self, number: int) -> Access:
        return self.accesses[int(self.steps[number].value)]

    def known(self, number: int) -> float | None:
        return self.steps[number].value if self.steps[number].op == "constant" else None

    def range_of(self, number: int) -> Range | None:
        step = self.steps[number]
        if step.op == "constant" and float(step.value).is_integer():
            return int(step.value), int(step.value)
        is_float = DTYPES[step.dtype].computes_as == "float"
        return self.ranges.get(number) or (None if is_float else whole_numbers(step.dtype))

    def _accessing(self, step: Step, access: Access, args: list[int]) -> int:
        if any(guard.index.is_outside(guard.extent) for guard in access.guards):
            return self.constant(0, step.dtype)
        if step.op == "inside" and not access.guards:
            return self.constant(1, step.dtype)
        if step.op == "index" and not access.index.terms:
            return self.constant(access.index.offset.factor, step.dtype)
        if access not in self.accesses:
            self.accesses.append(access)
        return self.add(step.op, step.dtype, *args, value=self.accesses.index(access))

    def _folded(self, op: str, dtype: str, args: list[int], value: float = 0) -> int:
        known, is_float = list(map(self.known, args)), DTYPES[dtype].computes_as == "float"
        if op == "select" and known[0] is not None:
            return args[1 if known[0] else 2]
        if op == "checked" and known[1]:
            return args[0]
        if (op in OPERATORS or op == "cast") and None not in known:
            with np.errstate(all="ignore"):
                given = [scalars.result(self.steps[arg], []) for arg in args]
                return self.constant(scalars.result(Step(op, dtype), given).item(), dtype)
        if op in ("floor_mod", "floor_divide") and not is_float:
            by = int(known[1] or 0)
            if by > 0 and by.bit_count() == 1:
                op = "bitwise_and" if op == "floor_mod" else "right_shift"
                other = by - 1 if op == "bitwise_and" else by.bit_length() - 1
                args = [args[0], self.constant(other, dtype)]
        number, found = self.add(op, dtype, *args, value=value), self._range(op, args)
        if found is None or not fits(found, dtype):
            return number
        self.ranges[number] = found
        is_known = found[0] == found[1] and not is_float and op != "checked"
        return self.constant(found[0], dtype) if is_known else number

    def _range(self, op: str, args: list[int]) -> Range | None:
        ranges = [found for arg in args if (found := self.range_of(arg))]
        if len(ranges) < len(args):
            return None
        if op in _MONOTONIC:
            corners = [int(_MONOTONIC[op](*ends)) for ends in itertools.product(*ranges)]
            return min(corners), max(corners)
        if op == "bitwise_and" and (masks := [high for low, high in ranges if low >= 0]):
            return 0, min(masks)
        if op == "right_shift":
            (low, high), (least, most) = ranges
            counts = (least, most) if 0 <= least <= most < 32 else (0, 63)
            return min(low >> count for count in counts), max(high >> count for count in counts)
        return None
