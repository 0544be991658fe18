"""Writes the entry points of regions that run collectives."""

from ..expr.dtypes import DTYPES
from ..expr.sizes import product
from ..gemm import emit as gemm
from ..gemm.plan import Plan
from ..gemm.policies import PLAIN
from ..source import RegionCode, dtype_constant
from ..spec import Spec
from .spec import Collective, GroupSpec, Member, OverlapSpec


def _enumerator(enum: str, name: str | None) -> str:
    return f"byoc::ccl::{enum}::k{(name or 'none').title().replace('_', '')}"


def _buffer(spec: Spec, number: int | None) -> str:
    return "{}" if number is None else f"{{t{number}, {product(spec.tensors[number].shape)}}}"


def _ranks(channel: str | None) -> str:
    if channel is None:
        return "const byoc::Ranks ranks(call);"
    name = "".join(f"\\{byte:03o}" for byte in channel.encode())
    return f'const byoc::Ranks ranks(call, "{name}");'


def _rank_check(collective: Collective) -> list[str]:
    if collective.ranks is None:
        return []
    return [f'ranks.expect_count("{collective.kind}", {collective.ranks});']


def _member_statements(spec: GroupSpec, member: Member) -> list[str]:
    collective, payload = member.collective, spec.tensors[member.payload]
    kind, dtype = collective.kind, dtype_constant(payload.dtype)
    buffers = f"{_buffer(spec, member.source)}, {_buffer(spec, member.target)}"
    lines = _rank_check(collective)
    if collective.splits:
        lines.append(f'ranks.expect_even_split("{kind}", {payload.shape[collective.axis]});')
    peer = "-1"
    if collective.relative:
        peer = f"ranks.shifted({collective.peer})"
    elif collective.peer is not None:
        peer = f'ranks.checked("{kind}", {collective.peer})'
    if kind == "scatter":
        lines_before_axis = product(payload.shape[: collective.axis])
        return [*lines, f"group.scatter({peer}, {dtype}, {lines_before_axis}, {buffers});"]
    how = f"{_enumerator('Kind', kind)}, {_enumerator('Reduction', collective.reduction)}"
    return [*lines, f"group.add({how}, {peer},", f"    {dtype}, {buffers});"]


def emit_group(spec: GroupSpec) -> RegionCode:
    body = [_ranks(spec.channel), "byoc::CollectiveGroup group(ranks);"]
    body += [line for member in spec.members for line in _member_statements(spec, member)]
    return RegionCode([*body, "group.run();"], "byoc/collective/group.h")


def emit_overlap(spec: OverlapSpec, plan: Plan, arch: str) -> RegionCode:
    """Every chunk takes the kernel that was chosen for the whole GEMM."""
    launches, kernels = gemm.launches(spec, plan, arch)
    collective = spec.collective
    tensor = spec.a.tensor if collective.kind == "all_gather" else spec.outputs[0].tensor
    arguments = [dtype_constant(spec.tensors[tensor].dtype), _buffer(spec, tensor)]
    arguments += [_enumerator("Reduction", collective.reduction)] * bool(collective.reduction)
    operands = (o for output in spec.outputs for o in output.operands)
    widths = ", ".join(str(DTYPES[spec.tensors[o.tensor].dtype].bytes) for o in operands)
    element_bytes = f"{{{spec.element_bytes}, {spec.out_bytes}, {{{widths}}}}}"
    body = [
        *gemm.problem_statements(spec),
        "auto multiply = [&](const byoc::Problem& problem) {",
        *(f"  {line}" for line in launches),
        "};",
        _ranks(spec.channel),
        *_rank_check(collective),
        f"byoc::Overlap(ranks, problem, {element_bytes}, multiply)",
        f"    .{collective.kind}({', '.join(arguments)});",
    ]
    return RegionCode(body, "byoc/collective/overlap.h", kernels, PLAIN.host_headers())
