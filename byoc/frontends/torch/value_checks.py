"""`torch._check` on a value in a tensor, for a file, which has no Python to read it with."""

import functools
import operator
from typing import Any

import torch
from torch import fx

from .importer import example, traced_call

aten = torch.ops.aten
_READ, _ASSERT = aten._local_scalar_dense.default, aten._assert_scalar.default
_ON_TENSORS = {
    **{
        getattr(operator, name): getattr(aten, name).Tensor
        for name in ("eq", "ne", "lt", "le", "gt", "ge", "add", "sub", "mul")
    },
    operator.and_: aten.bitwise_and.Tensor,
    operator.or_: aten.bitwise_or.Tensor,
    torch.sym_not: aten.logical_not.default,
    torch.sym_ite: aten.where.self,
}


def _dtype_of(number: Any) -> torch.dtype:
    if isinstance(number, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(number, int | torch.SymInt) else torch.float64


def _from_values(graph: fx.Graph) -> dict[fx.Node, None]:
    found: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if node.target is _READ or any(source in found for source in node.all_input_nodes):
            found[node] = None
    return found


def _as_tensors(graph: fx.Graph, nodes: dict[fx.Node, None]) -> None:
    call = functools.partial(traced_call, graph)
    tensors: dict[Any, fx.Node] = {}
    conditions: list[fx.Node] = []

    def tensor(number: Any) -> fx.Node:
        if isinstance(number, fx.Node) and number in tensors:
            return tensors[number]
        dtype = _dtype_of(fx.map_arg(number, example))
        return call(aten.scalar_tensor.default, number, dtype=dtype)

    for node in nodes:
        with graph.inserting_before(node):
            if node.target is _READ:
                value = call(aten.view.default, node.args[0], [])
                tensors[node] = call(aten._to_copy.default, value, dtype=_dtype_of(example(node)))
            elif node.target is _ASSERT:
                conditions.append(tensor(node.args[0]))
            else:
                tensors[node] = call(_ON_TENSORS[node.target], *map(tensor, node.args))
            # PyTorch spells one check as several, and each assertion waits for the card.
            if conditions and node.next not in nodes:
                holds = functools.reduce(
                    functools.partial(call, aten.logical_and.default), conditions
                )
                call(aten._assert_async.msg, holds, "a value fails the model's torch._check")
                conditions.clear()
    for node in reversed(nodes):
        graph.erase_node(node)


def check_values_as_tensors(graph: fx.Graph) -> None:
    """Only if nothing else depends on those values, since the graph is refused otherwise."""
    nodes = _from_values(graph)
    if nodes and all(node.target in (_READ, _ASSERT, *_ON_TENSORS) for node in nodes):
        with example(next(iter(nodes)).args[0]).fake_mode:
            _as_tensors(graph, nodes)
        graph.owning_module.recompile()
