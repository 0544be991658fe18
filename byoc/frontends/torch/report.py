"""What a PyTorch model's segments hold, and what runs in PyTorch between them."""

import logging
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ...codegen.errors import ByocError

if TYPE_CHECKING:
    from ...compiler.options import Options

logger = logging.getLogger("byoc")


@dataclass(frozen=True)
class FallbackRow:
    node: str
    operator: str
    reason: str


@dataclass(frozen=True, eq=False)
class Summary:
    """Of one traced graph: the module and options of each segment, and what is left to PyTorch."""

    modules: Sequence[tuple[Any, "Options"]]
    fallbacks: Sequence[FallbackRow]
    imported_calls: int = 0


def listed(rows: Iterable[FallbackRow]) -> str:
    """Each operator once, with its reason."""
    return ", ".join(dict.fromkeys(f"{row.operator} ({row.reason})" for row in rows))


def announce(rows: Sequence[FallbackRow], allowed: bool) -> None:
    if rows and not allowed:
        raise ByocError(f"fallback is off, and these would run in PyTorch: {listed(rows)}")
    for row in rows:
        logger.info("%s (node %s) runs in PyTorch: %s", row.operator, row.node, row.reason)


_ran: ContextVar[dict[Summary, None] | None] = ContextVar("ran", default=None)


@dataclass(eq=False)
class Noting:
    """`function`, which `summaries_of_call` then sees."""

    function: Callable[..., Any]
    summary: Summary

    def __call__(self, *args: Any) -> Any:
        if (ran := _ran.get()) is not None:
            ran[self.summary] = None
        return self.function(*args)


def summaries_of_call(model: Callable[..., Any], *args: Any, **kwargs: Any) -> list[Summary]:
    """Of the graphs that one call runs."""
    ran: dict[Summary, None] = {}
    token = _ran.set(ran)
    try:
        model(*args, **kwargs)
    finally:
        _ran.reset(token)
    return list(ran)
