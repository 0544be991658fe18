"""Finds a build by the graph of Dynamo or of an export, before AOTAutograd and TVM are imported.

Only a graph of PyTorch's own operators qualifies: what any other does is not in the graph.
"""

import functools
import sys
import types
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ....caching.slots import Slot
from ....caching.store import Uncacheable
from ..traced import Traced, unless_shared
from . import keys, plain
from .guards import Guards
from .recipes import built_from
from .requests import Request

_RUN_THEIR_GRAPHS = {"cond", "while_loop", "wrap_with_autocast", "wrap_with_set_grad_enabled"}
_OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket)


def _node_data(node: Any) -> list[Any]:
    target = node.target
    if isinstance(target, torch._ops.HigherOrderOperator):
        is_known = target.name() in _RUN_THEIR_GRAPHS
    elif node.op == "call_method":
        is_known = hasattr(torch.Tensor, target)
    else:
        is_known = not isinstance(target, _OPERATORS) or str(target).startswith(("aten.", "prims."))
    if not is_known:
        raise Uncacheable(f"what {target} does is not in the graph")
    is_weight = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return [keys.described(node.meta.get("example_value")), is_weight]


def _input_data(node: Any, value: Any) -> Any:
    """Dynamo gives real tensors, and has their open sizes in the nodes."""
    if not torch.is_tensor(value):
        return keys.described(value)
    described, noted = keys.described(value), node.meta.get("example_value")
    is_open = torch.is_tensor(noted) and noted._has_symbolic_sizes_strides and not is_fake(value)
    return [
        None if is_open else described,
        value.requires_grad,
        value.is_leaf,
        value.is_inference(),
    ]


def _check_for_patches() -> None:
    """PyTorch's functions call each other, so the graph need not name the one that was replaced."""
    theirs = {"torch", "typing_extensions", *sys.stdlib_module_names}
    for owner in (torch, torch.Tensor, torch.functional, torch.nn.functional, torch._C._nn):
        for name, value in list(vars(owner).items()):
            while isinstance(value, functools.partial | functools.partialmethod):
                value = value.func
            # A wrapper takes the name and the module of what it replaces, but not the globals.
            if isinstance(value, types.FunctionType | types.MethodType):
                home = getattr(value, "__globals__", {}).get("__name__", "torch")
                if home.partition(".")[0] not in theirs:
                    raise Uncacheable(f"{home} has replaced {owner.__name__}.{name}")


def _sharing_memory(examples: Sequence[Any]) -> list[int]:
    storages = {
        at: x.untyped_storage()._cdata for at, x in enumerate(examples) if torch.is_tensor(x)
    }
    counts = Counter(storages.values())
    return [at for at, storage in storages.items() if counts[storage] > 1]


def _default_devices() -> list[str]:
    """Any other mode is a user's code, and sees each operator."""
    modes = [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]
    if not all(type(mode) is DeviceContext for mode in modes):
        raise Uncacheable("a mode of PyTorch's is active")
    return [str(mode.device) for mode in modes]


def trace(
    module: Any, examples: Sequence[Any], weights: Collection[int] | None, request: Request
) -> Traced:
    """`tracing.trace`, unless the cache has its result."""
    guards, cards = Guards(), functools.cache(lambda: keys.cards_of(module, examples))

    def subject() -> Any:
        if TracingContext.get().fakify_first_call:
            raise Uncacheable("it is a part of a larger graph")
        _check_for_patches()
        inputs = zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)
        return (
            [keys.graph_data(module, _node_data), [_input_data(*pair) for pair in inputs]],
            [None if weights is None else sorted(weights), _sharing_memory(examples)],
            sorted(TensorifyState.force_specializations),
            [guards.before(), keys.modes(), _default_devices()],
            # A device without a number is the current one.
            [cards(), bool(cards()) and torch.cuda.current_device()],
        )

    def opened(data: dict[str, Any]) -> Traced | set[str]:
        if "fixed_floats" in data:
            return set(data["fixed_floats"])
        guards.check(data["guards"])
        built = built_from(data["recipe"], lambda: request.options)
        function = plain.wrapped(built, data)
        guards.assume(data["guards"])
        function = unless_shared(function, module, data["changed"], lambda: request.options)
        return Traced(function, built.summary)

    slot = Slot("a model's graph", subject, lambda: request.context(bool(cards())))
    if isinstance(found := slot.read(opened), Traced):
        return found
    if found:
        # As AOTAutograd would, it has Dynamo trace again with these floats as constants.
        TensorifyState.force_specializations.update(found)
        raise TensorifyScalarRestartAnalysis
    from .. import tracing

    fixed = set(TensorifyState.force_specializations)
    try:
        traced = tracing.trace(module, examples, weights, request.options)
    except TensorifyScalarRestartAnalysis:
        if added := TensorifyState.force_specializations - fixed:
            slot.write(lambda: {"fixed_floats": sorted(added)})
        raise
    stored, traced.stored = traced.stored, None

    def data() -> dict[str, Any]:
        if not stored or stored["inputs"] != len(examples):
            raise Uncacheable(
                "it needs AOTAutograd around it, or its functional graph is not stored"
            )
        if stored["cards"] != cards():
            raise Uncacheable("it uses a GPU that none of its inputs is on")
        if set(stored["changed"]).intersection(_sharing_memory(examples)):
            raise Uncacheable("it changes an input whose memory another one shares")
        return {**stored, "guards": guards.added()}

    slot.write(data)
    return traced
