"""What was offloaded, and why the rest was not."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ..codegen.errors import Cause
from ..patterns.graph.nodes import Node, handle
from ..patterns.match import Rejection
from ..patterns.region import Region
from ..remainder.refusals import refusal
from ..sharding.report import Sharding
from . import leftovers
from .selection import Body, is_general
from .tables import table

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RegionRow:
    """`notes` say why the region is no larger, or why it is no more than pointwise."""

    function: str
    pattern: str
    outputs: list[str]
    operators: list[str]
    problem: str
    notes: list[str]


@dataclass(frozen=True)
class RejectionRow:
    """`pattern` is empty if no entry matched. `compile` fails for the targets in `refused_for`,
    which are `cpu` and `gpu`."""

    function: str
    pattern: str
    binding: str
    operator: str
    reason: str
    refused_for: tuple[str, ...] = ()
    cause: Cause = Cause.OTHER


@dataclass(frozen=True)
class LeftOutRow:
    """A registered entry that took no part."""

    pattern: str
    reason: str


def _region_row(
    function: str, region: Region, refused: Iterable[tuple[str, Rejection]]
) -> RegionRow:
    outputs = [node.name for node in region.outputs]
    problem = region.spec.describe() if region.spec else ", ".join(region.operators)
    notes = region.notes + list(dict.fromkeys(f"no {name}: {why.reason}" for name, why in refused))
    return RegionRow(function, region.name, outputs, region.operators, problem, notes)


def _rejection_rows(
    function: str, node: Node, rejections: Sequence[tuple[str, Rejection]]
) -> Iterator[RejectionRow]:
    """Of a binding outside the regions that was turned down, is heavy, or cannot be compiled."""
    # Entries of one family often give the same reason; the most general comes last.
    for why, pattern in {why: name for name, why in rejections}.items():
        yield RejectionRow(function, pattern, node.name, node.op, why.reason, (), why.cause)
    refusals = {"cpu": refusal(node, False), "gpu": refusal(node, True)}
    for reason in dict.fromkeys(filter(None, refusals.values())):
        targets = tuple(target for target, own in refusals.items() if own == reason)
        yield RejectionRow(function, "", node.name, node.op, reason, targets)
    if not (rejections or any(refusals.values())) and (loss := leftovers.loss(node)) is not None:
        yield RejectionRow(function, "", node.name, node.op, loss.reason, (), loss.cause)


@dataclass
class Report:
    """`str()` gives tables, and `to_json()` the same as data."""

    regions: list[RegionRow] = field(default_factory=list)
    left_behind: list[RejectionRow] = field(default_factory=list)
    left_out: list[LeftOutRow] = field(default_factory=list)
    sharding: Sharding | None = None

    @staticmethod
    def of(turns: Sequence[Sequence[Body]], left_out: Mapping[Any, str]) -> "Report":
        """`turns` have the bodies as each run of entries saw them, and its choices."""
        report = Report(left_out=[LeftOutRow(entry.name, why) for entry, why in left_out.items()])
        rejected: dict[Any, list[tuple[str, Rejection]]] = defaultdict(list)
        for function, _, selection in itertools.chain(*turns):
            for node, rejections in selection.rejections.items():
                rejected[handle(node.var), node.op] += rejections
            for _, region in sorted(selection.regions.items()):
                nodes = region.core if is_general(region) else ()
                refused = (r for node in nodes for r in rejected[handle(node.var), node.op])
                report.regions.append(_region_row(function, region, refused))
        for function, graph, _ in turns[-1]:
            for node in (node for node in graph.nodes if node.owner is None):
                report.left_behind += _rejection_rows(
                    function, node, rejected[handle(node.var), node.op]
                )
        return report

    def to_dict(self) -> dict[str, object]:
        return {"version": FORMAT_VERSION, **asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    def __str__(self) -> str:
        candidates = len({(row.function, row.binding) for row in self.left_behind})
        parts = [f"regions: {len(self.regions)}, candidates left to TVM: {candidates}"]
        if self.regions:
            headers = ["function", "result", "region", "problem", "why it ends there"]
            width = len(headers) - (not any(row.notes for row in self.regions))
            rows = [
                [r.function, ", ".join(r.outputs), r.pattern, r.problem, "; ".join(r.notes)][:width]
                for r in self.regions
            ]
            parts.append(table(headers[:width], rows))
        if left := [row for row in self.left_behind if not row.refused_for]:
            rows = [[r.function, r.binding, r.operator, r.pattern, r.reason] for r in left]
            parts.append(table(["function", "left to TVM", "operator", "entry", "reason"], rows))
        if refused := [row for row in self.left_behind if row.refused_for]:
            rows = [
                [r.function, r.binding, r.operator, ", ".join(r.refused_for), r.reason]
                for r in refused
            ]
            parts.append(table(["function", "refused", "operator", "for", "reason"], rows))
        if self.left_out:
            rows = [[row.pattern, row.reason] for row in self.left_out]
            parts.append(table(["entry left out", "reason"], rows))
        return "\n\n".join([*parts, str(self.sharding)] if self.sharding else parts)
