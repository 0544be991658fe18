"""What a wired graph calls beside operators: segments, and these. A node keeps its part."""

from dataclasses import dataclass
from typing import Any

from torch import fx

from .sizes import as_function

PART = "byoc_part"


@dataclass
class Formula:
    """A size, from the values of `symbols`."""

    value: Any
    symbols: list[Any]


@dataclass
class Held:
    """A constant, or the function of a branch."""

    value: Any

    def __call__(self) -> Any:
        return self.value


def add_call(graph: fx.Graph, part: Any, *args: Any) -> Any:
    run = as_function(part.value, part.symbols) if isinstance(part, Formula) else part

    # A graph can only call what has a name.
    def stage(*args: Any) -> Any:
        return run(*args)

    node = graph.call_function(stage, args)
    node.meta[PART] = part
    return node
