"""What was measured, and its tables."""

from dataclasses import dataclass, field
from typing import NamedTuple

from tabulate import tabulate

from ..codegen.floor import Floor
from ..codegen.spec import Spec
from ..compiler.tables import one_line

_LONGEST_NAME, _LONGEST_PROBLEM = 44, 72


@dataclass
class KernelRow:
    """A region's entry point, or without a `spec` another kernel. The times are of one call."""

    kernel: str
    problem: str
    microseconds: float
    floor: Floor
    spec: Spec | None = None
    calls: int = 0

    @property
    def total(self) -> float:
        return self.calls * self.microseconds

    @property
    def lost(self) -> float:
        """The microseconds by which all of its calls exceed their floor."""
        return self.calls * max(self.microseconds - self.floor.microseconds, 0)


class UntimedRow(NamedTuple):
    kernel: str
    problem: str
    calls: int
    reason: str


def _cut(text: str, length: int) -> str:
    text = one_line(text)
    return text if len(text) <= length else f"{text[: length - 3]}..."


@dataclass
class Timings:
    """`kernels` has the one that loses most time first. `str()` gives tables."""

    card: str
    kernels: list[KernelRow] = field(default_factory=list)
    not_timed: list[UntimedRow] = field(default_factory=list)

    def _timed(self) -> str:
        total = sum(row.total for row in self.kernels)
        rows = [
            [
                _cut(row.kernel, _LONGEST_NAME), _cut(row.problem, _LONGEST_PROBLEM), row.calls,
                row.microseconds, *row.floor, row.microseconds / row.floor.microseconds,
                row.total / (total or 1), row.lost,
            ]
            for row in self.kernels
        ]  # fmt: skip
        headers = "kernel", "problem", "calls", "µs", "floor µs", "bound by", "over floor"
        table = tabulate(
            rows, [*headers, "share", "µs lost"], floatfmt=[*[".2f"] * 7, ".1%", ".1f"]
        )
        text = f"{self.card}; each kernel alone, in a CUDA graph, with a cold cache\n\n{table}"
        if least := sum(row.calls * row.floor.microseconds for row in self.kernels):
            outside = sum(row.total for row in self.kernels if row.spec is None) / total
            text += f"\n\nall calls: {total:.1f} µs, {total / least:.2f} times their floor of "
            text += f"{least:.1f}; {outside:.1%} of it outside the regions"
        return text

    def __str__(self) -> str:
        parts = [self._timed()] if self.kernels else []
        if self.not_timed:
            parts.append(tabulate(self.not_timed, ["not timed", "problem", "calls", "reason"]))
        return "\n\n".join(parts) or "the call launched no kernel"
