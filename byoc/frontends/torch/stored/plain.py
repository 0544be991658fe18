"""What AOTAutograd's wrapper does around a plain graph, so that a stored one needs no trace.

A graph is plain if it has no backward pass and no side effect, if it changes inputs only by itself,
and if no result is a view of an input.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch


def wrapper_of(metadata: Any, inputs: int) -> dict[str, Any] | None:
    """None unless the graph, which has so many `inputs` and no backward pass, is plain."""
    if (
        metadata.tokens
        or metadata.num_outputs_aliased
        or metadata.num_intermediate_bases
        or metadata.num_mutated_inp_runtime_indices
        or metadata.grad_enabled_mutation is not None
        or torch._functorch.config.functionalize_rng_ops
    ):
        return None
    results = enumerate(metadata.output_info)
    return {
        "inputs": inputs,
        "changed": [at for at, info in enumerate(metadata.input_info) if info.mutates_data],
        "versioned": list(metadata.mutated_graph_handled_indices_seen_by_autograd),
        "open_axes": [[at, sorted(info.dynamic_dims)] for at, info in results if info.dynamic_dims],
    }


def _marking_of_open_axes() -> Callable[..., None]:
    """It tells Dynamo to open them at once in the next graph. PyTorch 2.11 has the second name."""
    from torch._functorch._aot_autograd import runtime_wrappers as wrappers

    found = getattr(wrappers, "mark_dynamo_propagated_dynamic_indices", None)
    return found or wrappers.maybe_mark_dynamic_helper


def wrapped(function: Callable[..., Any], wrapper: dict[str, Any]) -> Callable[..., Any]:
    versioned, open_axes = wrapper["versioned"], [(at, {*a}) for at, a in wrapper["open_axes"]]
    mark = _marking_of_open_axes() if open_axes else None
    # The graph has autocast's conversions already.
    as_it_is = torch._C._DisableAutocast if torch._C._is_any_autocast_enabled() else nullcontext

    @torch.compiler.disable
    def run(*args: Any) -> Any:
        if versioned:
            torch.autograd.graph.increment_version([args[at] for at in versioned])
        with torch.no_grad() if torch.is_grad_enabled() else nullcontext(), as_it_is():
            results = list(function(*args))
        for at, axes in open_axes:
            mark(results[at], axes)  # type: ignore[misc]
        return results

    return run
