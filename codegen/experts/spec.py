"""The spec of a grouped matmul."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from ..expr.sizes import Size
from ..floor import Demand
from ..gemm.spec import GemmSpec
from ..spec import OPTIONAL


@dataclass(frozen=True)
class Gather:
    """The tensor `index` says which row of the left matrix each row of the product reads."""

    FIRST_FORMAT: ClassVar[int] = 4
    index: int


@dataclass(frozen=True)
class _Routed:
    table: int
    is_picked: bool


# As the last base, `_Routed` puts its fields ahead of those that have defaults.
@dataclass(frozen=True)
class GroupedSpec(GemmSpec, _Routed):
    """A GEMM with one output, whose weights' batch runs over groups of its rows.

    The tensor `table` has the row at which each group ends, and the last takes all that are left.
    If `is_picked`, it has each row's group instead.
    """

    gather: Gather | None = field(default=None, metadata=OPTIONAL)

    @property
    def gathers_rows(self) -> bool:
        return self.gather is not None

    @property
    def groups(self) -> Size:
        return self.weights[0].batch[0].extent

    def demand(self, symbols: Sequence[int] = ()) -> Demand:
        """As if the rows were spread over as many groups as they can be."""
        whole, groups = super().demand(symbols), self.groups.value(symbols)
        weights = self.tensors[self.weights[0].tensor].byte_count(symbols)
        unread = weights * max(groups - self.m.value(symbols), 0) // max(groups, 1)
        return whole._replace(bytes=whole.bytes - unread)

    def describe(self) -> str:
        rows = " by row" * self.is_picked + ", gathered" * self.gathers_rows
        return f"{self.groups} groups{rows}: {super().describe()}"
