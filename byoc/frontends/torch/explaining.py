"""The report on a model from `from_torch` or `torch.compile`."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ...codegen.errors import ByocError
from ...compiler.pipeline import explained
from ...compiler.report import Report
from ...compiler.tables import table
from .model import CompiledModel
from .report import FallbackRow, Summary, summaries_of_call


@dataclass
class ModelReport(Report):
    """A region's `function` is its segment. `imported_calls` counts the operators in segments."""

    in_pytorch: list[FallbackRow] = field(default_factory=list)
    imported_calls: int = 0

    def __str__(self) -> str:
        text = f"{super().__str__()}\n\noperators left to PyTorch: {len(self.in_pytorch)}"
        rows = [vars(row).values() for row in self.in_pytorch]
        listed = table(["left to PyTorch", "operator", "reason"], rows)
        return f"{text}\n\n{listed}" if rows else text


def report_of(summaries: Iterable[Summary]) -> ModelReport:
    report, segments = ModelReport(), 0
    for summary in summaries:
        report.in_pytorch += summary.fallbacks
        report.imported_calls += summary.imported_calls
        for mod, options in summary.modules:
            _, part = explained(mod, options)
            report.left_out += [row for row in part.left_out if row not in report.left_out]
            segments += 1
            name = f"segment {segments}"
            report.regions += [replace(row, function=name) for row in part.regions]
            report.left_behind += [replace(row, function=name) for row in part.left_behind]
    return report


def explain(model: Any, inputs: Any, kwargs: Any) -> ModelReport:
    if inputs is None and kwargs is None:
        if not isinstance(model, CompiledModel):
            raise ByocError("to explain a model from torch.compile, give it inputs=(...)")
        return report_of([model.summary])
    args = (inputs,) if torch.is_tensor(inputs) else inputs or ()
    if not (summaries := summaries_of_call(model, *args, **kwargs or {})):
        raise ByocError(
            'the call ran nothing of byoc\'s; pass a model from torch.compile(..., backend="byoc") '
            "or byoc.from_torch"
        )
    return report_of(summaries)
