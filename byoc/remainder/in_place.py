"""Gives a region that writes in place one tensor for its input and its output, where none can tell.

With two, its entry point first copies the input.
"""

from collections.abc import Mapping
from typing import Any

from tvm import IRModule, ir, relax

from ..codegen.spec import Spec
from ..patterns.graph.nodes import Graph, Node
from ..rewrites.bodies import rewrite_bodies, with_values
from .memory import is_kernel_call, kernels_of

_ATTRIBUTE = "byoc.in_place"
ALLOCATION = "builtin.alloc_tensor"


def noted(mod: IRModule, specs: Mapping[str, Spec]) -> IRModule:
    """The positions of each such output and its input among a region's arguments.

    A region goes by its entry point's name, or on the CPU by the text passed ahead of those.
    """
    pairs = {
        symbol: [
            [spec.tensors[output].argument, spec.tensors[source].argument]
            for output, source in spec.in_place().items()
            if spec.tensors[source].argument is not None
            and spec.tensors.count(spec.tensors[source]) == 1  # else it is read as it is written
        ]
        for symbol, spec in specs.items()
        if spec.in_place()
    }
    return mod.with_attr(_ATTRIBUTE, pairs) if pairs else mod


def _is_whole_view(node: Node) -> bool:
    if node.op == "memory.view":
        offset = node.args[3]
        return offset.op != "literal" or offset.scalar() == 0
    return node.op in ("alias", "reshape", "match_cast", "memory.ensure_zero_offset")


def origin(node: Node) -> Node:
    """The node that first gave this memory or this tuple."""
    while True:
        if node.op == "item" and (whole := origin(node.args[0])).op == "tuple":
            node = whole.args[node.value.index]
        elif _is_whole_view(node):
            node = node.args[0]
        else:
            return node


def names_of(tensor: Node) -> list[Node]:
    """The nodes that are its memory, and the tuples that hold it."""
    names = [tensor]
    for name in names:
        names += (u for u in name.users if u.op == "tuple" or origin(u) is tensor)
    return names


class Overwrites:
    """Which outputs of a module's calls may be one of their inputs."""

    def __init__(self, mod: IRModule) -> None:
        self._pairs = mod.attrs.get(_ATTRIBUTE) or {}

    def in_call(self, call: Node) -> list[tuple[Node, Node]]:
        """The origins of each such output and its input, unless the call reads that otherwise."""
        if not isinstance(callee := call.value.op, relax.ExternFunc):
            return []
        name, given = str(callee.global_symbol), list(map(origin, call.args))
        if isinstance(given[0].value, ir.StringImm):
            name = str(given.pop(0).value.value)
        pairs = [(given[int(a)], given[int(b)]) for a, b in self._pairs.get(name, ())]
        return [pair for pair in pairs if given.count(pair[1]) == 1]


def _ends_at(tensor: Node, call: Node, kernels: set[int]) -> bool:
    """Whether it was allocated here, only kernels have seen it, and `call` is the last."""
    names = names_of(tensor)
    readers = {user for name in names for user in name.users}.difference(names)
    return (
        tensor.op == ALLOCATION
        and not any(name.escapes for name in names)
        and all(
            user.op == "item" or (user.index <= call.index and is_kernel_call(user, kernels))
            for user in readers
        )
    )


def shared(mod: IRModule) -> IRModule:
    """It runs once every call has its outputs as arguments."""
    if _ATTRIBUTE not in mod.attrs:
        return mod
    kernels, overwrites = kernels_of(mod), Overwrites(mod)

    def in_body(graph: Graph) -> Any:
        values = {
            output: same_memory(source, output)
            for call in graph.by_op["call"]
            for output, source in overwrites.in_call(call)
            if output.op == ALLOCATION and source.index < output.index
            if _ends_at(source, call, kernels)
        }
        return with_values(graph, values)

    return rewrite_bodies(mod, in_body)


def same_memory(source: Node, allocation: Node) -> Any:
    """What takes the allocation's place."""
    if source.shape == allocation.shape and source.dtype == allocation.dtype:
        return source.var
    return relax.op.memory.view(source.var, allocation.ty.shape, allocation.dtype)
