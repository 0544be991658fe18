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


def scheduler_of(spec: GroupedSpec) -> str:
    return "Picked" if spec.is_picked else "Grouped"


def problem_statements(spec: GroupedSpec) -> list[str]:
    """They declare `groups` too."""
    members = ["{}", f"t{spec.table}", spec.groups]
    if spec.is_picked:
        members.append(int(spec.tensors[spec.table].dtype == "int64"))
    *problem, last = gemm.problem_statements(spec)
    return [
        f"const byoc::{scheduler_of(spec)} groups{braces(members)};",
        *problem,
        last.removesuffix("};") + ", .uneven = true};",
    ]


def _source(spec: GroupedSpec) -> Source:
    if spec.gather is None:
        return Source("GroupedRows", _FOLDER)
    index, stored_rows = spec.gather.index, spec.tensors[spec.a.tensor].shape[0]
    members = [f"t{index}", spec.tensors[index].dtype == "int64", stored_rows]
    return Source("GatheredRows", _FOLDER, braces(members))


def policies_of(spec: GroupedSpec) -> Policies:
    kind = scheduler_of(spec)
    return Policies(kind.lower(), _Grouped(kind, _FOLDER), _source(spec))


def emit(spec: GroupedSpec, plan: Plan, arch: str) -> RegionCode:
    return gemm.emit(spec, plan, arch, policies_of(spec), problem_statements(spec))
