"""Puts our operators in the place of PyTorch's collectives and of the waits for them.

A channel and its process group do not meet, so all ranks must choose alike. The choice therefore
reads only what they share: the kind of call, its type, and the group's back end. It reads no size.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx

from ....codegen.collective.spec import Collective
from ....codegen.errors import Unsupported
from ....compiler.options import Options
from ..converters.site import dtype_name
from ..importer import example
from ..lowering import tensors_in
from ..machine import options_on
from . import operators
from .marks import LEFT_TO_PYTORCH, communicates
from .rows import without_reordering

_BACKENDS = {"cpu": "gloo", "cuda": "nccl"}
_WAIT = "_c10d_functional::wait_tensor"


class _Route(NamedTuple):
    """`settings` gives our operator's arguments from the group's size and PyTorch's arguments."""

    operator: Any
    settings: Callable[..., tuple[Any, ...]]


def _reduction(name: str) -> str:
    return "prod" if name == "product" else name


_ALL_REDUCE = _Route(operators.all_reduce, lambda _, op: (_reduction(op),))
_ALL_GATHER = _Route(operators.all_gather, lambda _, ranks: (ranks,))
_REDUCE_SCATTER = _Route(operators.reduce_scatter, lambda _, op, ranks: (_reduction(op), ranks))
_ROUTES = {
    "_c10d_functional::all_reduce": _ALL_REDUCE,
    "_c10d_functional::all_reduce_coalesced": _ALL_REDUCE,
    "_c10d_functional::all_gather_into_tensor": _ALL_GATHER,
    "_c10d_functional::all_gather_into_tensor_coalesced": _ALL_GATHER,
    "_c10d_functional::reduce_scatter_tensor": _REDUCE_SCATTER,
    "_c10d_functional::reduce_scatter_tensor_coalesced": _REDUCE_SCATTER,
    "_c10d_functional::broadcast": _Route(operators.broadcast, lambda _, root: (root,)),
    "_dtensor::shard_dim_alltoall": _Route(
        operators.all_to_all, lambda ranks, gathered, scattered: (gathered, scattered, ranks)
    ),
}


def _name(node: Any) -> str | None:
    return node.target.name() if isinstance(node.target, torch._ops.OpOverload) else None


def _require_a_like_backend(group: Any, device: Any) -> None:
    pairs = torch.distributed.get_backend_config(group).split(",")
    backend = dict(pair.split(":") for pair in pairs).get(device.type)
    if backend != _BACKENDS.get(device.type):
        raise Unsupported(f"its group sends {device.type} tensors by {backend or 'no back end'}")


def _settings(node: Any, has_gpu: bool, options: Options) -> tuple[Any, ...]:
    """Of our operator, behind its tensor. Raises Unsupported if the call stays PyTorch's."""
    if _name(node) == "_c10d_functional::all_to_all_single":
        raise Unsupported("one rank cannot tell whether all ranks' pieces are equal")
    if (route := _ROUTES.get(_name(node) or "")) is None or node.kwargs:
        raise Unsupported("no region runs this collective")
    _, *given, group_name = node.args
    if not all(isinstance(value, int | str) for value in (*given, group_name)):
        raise Unsupported("its group or its root is known only at run time")
    group, kind = operators.group_named(group_name), route.operator.overloadpacket.__name__
    settings = route.settings(group.size(), *given)
    reduction = settings[0] if isinstance(settings[0], str) else None
    for tensor in tensors_in(example(node)):
        _require_a_like_backend(group, tensor.device)
        if has_gpu and tensor.is_cpu:
            raise Unsupported("it runs on the CPU")
        Collective(kind, reduction).validate(dtype_name(tensor.dtype))
        if reduction == "avg" and not tensor.is_floating_point():
            raise Unsupported("PyTorch's back ends differ in how they average integers")
        entries = options_on(tensor.device, options).rules().entries
        if not any(entry.name == f"nccl.{kind}" for entry in entries):
            raise Unsupported(f"nccl.{kind} is not among the patterns")
    return *settings, operators.channel_name(group_name)


def _waits_for(result: Any) -> list[Any]:
    return [user for user in result.users if _name(user) == _WAIT]


def _replace(graph: fx.Graph, node: Any, settings: tuple[Any, ...]) -> None:
    """A coalesced call becomes one call for each tensor, which the partitioner groups again."""
    is_coalesced = not isinstance(node.args[0], fx.Node)
    sources = node.args[0] if is_coalesced else [node.args[0]]
    ours = []
    for source, value in zip(sources, tensors_in(example(node)), strict=True):
        with graph.inserting_before(node):
            ours.append(
                graph.call_function(_ROUTES[node.target.name()].operator, (source, *settings))
            )
        ours[-1].meta.update(node.meta, val=value)
    for result in list(node.users) if is_coalesced else [node]:
        new = ours[result.args[1] if result.target is operator.getitem else 0]
        for old in (*_waits_for(result), result):
            old.replace_all_uses_with(new)
            graph.erase_node(old)
    if is_coalesced:
        graph.erase_node(node)


def route_collectives(module: fx.GraphModule, options: Options) -> None:
    """The graph then starts by opening the channels that it uses."""
    graph = module.graph
    calls = [node for node in graph.nodes if communicates(node.target) and _name(node) != _WAIT]
    if not calls:
        return
    has_gpu = any(t.is_cuda for node in graph.nodes for t in tensors_in(example(node)))
    groups: dict[str, None] = {}
    for node in calls:
        try:
            settings = _settings(node, has_gpu, options)
        except Unsupported as reason:
            waits = (wait for result in (node, *node.users) for wait in _waits_for(result))
            for left in (node, *waits):
                left.meta[LEFT_TO_PYTORCH] = str(reason)
        else:
            groups[node.args[-1]] = None
            _replace(graph, node, settings)
    without_reordering(graph)
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for name in groups:
            graph.call_function(operators.open_channel, (name, "cuda" if has_gpu else "cpu"))
    module.recompile()
