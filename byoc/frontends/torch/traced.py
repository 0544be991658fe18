"""A graph that is ready to be called, whether it was built or comes from the cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from .overlap import Overlaps
from .report import FallbackRow, Noting, Summary, announce

if TYPE_CHECKING:
    from ...compiler.options import Options


@dataclass
class Traced:
    """From `stored`, the cache can make the same function without a trace."""

    function: Callable[..., Any]
    summary: Summary
    stored: dict[str, Any] | None = None


def in_pytorch(function: Callable[..., Any], reason: str, options: "Options") -> Traced:
    summary = Summary((), [FallbackRow("all", "the whole graph", reason)])
    announce(summary.fallbacks, options.fallback)
    return Traced(Noting(function, summary), summary)


def unless_shared(
    function: Callable[..., Any],
    module: Any,
    changed: Sequence[int],
    options: Callable[[], "Options"],
) -> Callable[..., Any]:
    overlaps = Overlaps(changed)

    @torch.compiler.disable
    def run(*args: Any) -> Any:
        if overlaps.changes_shared_memory(args):
            reason = "it changes an input whose memory another one shares"
            return in_pytorch(module.forward, reason, options()).function(*args)
        return function(*args)

    return run if changed else function
