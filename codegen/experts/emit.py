"""Writes a grouped matmul's source: the GEMM kernels, with a scheduler of its own."""

from ..cpp import braces
from ..gemm import emit as gemm
from ..gemm.kernels import Choice
from ..gemm.plan import Plan
from ..gemm.policies import Policies, Scheduler, Source
from ..source import RegionCode
from .spec import GroupedSpec

_FOLDER = "byoc/experts"


class _Grouped(Scheduler):
    def argument(self, choice: Choice) -> str:
        return "groups"


def emit(spec: GroupedSpec, plan: Plan, arch: str) -> RegionCode:
    kind, members = "Grouped", ["{}", f"t{spec.table}", spec.groups]
    if spec.is_picked:
        kind, members = "Picked", [*members, int(spec.tensors[spec.table].dtype == "int64")]
    *problem, last = gemm.problem_statements(spec)
    statements = [
        f"const byoc::{kind} groups{braces(members)};",
        *problem,
        last.removesuffix("};") + ", .uneven = true};",
    ]
    policies = Policies(kind.lower(), _Grouped(kind, _FOLDER), Source("GroupedRows", _FOLDER))
    return gemm.emit(spec, plan, arch, policies, statements)
