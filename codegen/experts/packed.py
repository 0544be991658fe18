"""A grouped matmul whose weights are expressions of packed tensors."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..expr.sizes import ONE, Size
from ..floor import Demand
from ..gemm.kernels import Choice
from ..gemm.packed.emit import Emitter
from ..gemm.packed.spec import PackedSpec
from ..gemm.policies import Policies
from ..gemm.spec import GemmSpec
from . import emit
from .plan import best_choice
from .spec import GroupedSpec

_ANY_ROWS = (1 << 31) - 1


@dataclass(frozen=True)
class PackedGroupsSpec(PackedSpec):
    """Each dense matrix has the lines of all groups, one group after the other."""

    gemm: GroupedSpec

    @property
    def most_few_rows(self) -> int:
        """A row that picks its group shares no weights, so a tall tile could never pay."""
        each = super().most_few_rows
        return _ANY_ROWS if self.gemm.is_picked else each * self.gemm.groups.factor

    @property
    def takes_many_rows(self) -> bool:
        return self.few_rows != _ANY_ROWS and super().takes_many_rows

    def demand(self, symbols: Sequence[int] = ()) -> Demand:
        """As if the rows were spread over as many groups as they can be."""
        whole, groups = super().demand(symbols), self.gemm.groups.factor
        stored = sum(self.tensors[number].byte_count() for number in self.packed)
        unread = stored * max(groups - self.gemm.m.value(symbols), 0) // groups
        return whole._replace(bytes=whole.bytes - unread)


class GroupsEmitter(Emitter):
    HEADER, KERNEL_HEADER = "byoc/experts/packed.h", "byoc/experts/packed.cuh"
    MACRO = "packed_groups"
    spec: PackedGroupsSpec

    def row_tiles(self) -> int:
        gemm = self.spec.gemm
        return gemm.groups.factor if gemm.m.symbols else min(gemm.m.factor, gemm.groups.factor)

    def rows_at_a_time(self) -> tuple[Size, int]:
        gemm = self.spec.gemm
        # Groups differ in size, so the low tile must hold more than their mean.
        return (ONE, 1) if gemm.is_picked else (gemm.m, max(gemm.groups.factor // 2, 1))

    def problem(self) -> list[str]:
        return emit.problem_statements(self.spec.gemm)

    def scheduler(self) -> tuple[list[str], list[str]]:
        gemm = self.spec.gemm
        return [f"byoc::{emit.scheduler_of(gemm)}"], ["groups"]

    def policies(self) -> Policies:
        return emit.policies_of(self.spec.gemm)

    def choice(self, problem: GemmSpec, tma: bool) -> Choice:
        return best_choice(problem, tma, self.spec.gemm.is_picked, decodes=True)
