"""The back end of `torch.compile(model, backend="byoc")`.

Dynamo hands over a graph whose inputs are the weights, the tensors and the sizes that vary. It
checks what the graph assumes, and gives one graph to all modules of a class.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ...codegen.errors import ByocError
from .stored.requests import Request
from .stored.starts import trace

_MODES: dict[str | None, dict[str, bool]] = {
    None: {},
    "default": {},
    "reduce-overhead": {"cuda_graph": True},
    "max-autotune": {"cuda_graph": True, "tune": True},
    "max-autotune-no-cudagraphs": {"tune": True},
}


def compile_graph(
    module: Any, examples: Sequence[Any], mode: str | None, options: Mapping[str, Any]
) -> Callable[..., Any]:
    if mode not in _MODES:
        raise ByocError(f"there is no mode {mode}; there are {', '.join(filter(None, _MODES))}")
    if isinstance(options.get("patterns"), Iterator):
        raise ByocError("give `patterns` as a list: each of a model's graphs reads it")
    return trace(module, examples, None, Request({**_MODES[mode], **options})).function
