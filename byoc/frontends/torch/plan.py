"""Cuts a functional ATen graph into our segments and PyTorch's calls between them."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from .dependencies import Dependencies, is_arithmetic, parent
from .distributed.marks import communicates
from .importer import example, literal_of
from .lowering import tensors_in
from .report import FallbackRow
from .sizes import symbols_of
from .support import MOVES, Support, device_of, is_view
from .writes import changes_an_input, is_taken

aten = torch.ops.aten
# Set on a node that only serves the backward pass.
FOR_BACKWARD = "byoc_for_backward"
_CHECKS = {
    aten._assert_async, aten._assert_scalar, aten._assert_tensor_metadata, aten.sym_constrain_range,
    aten.sym_constrain_range_for_size,
}  # fmt: skip


@dataclass(eq=False)
class Group:
    """Nodes that become one Relax function."""

    device: Any
    nodes: list[Any] = field(default_factory=list)


def name_of(node: Any) -> str:
    target = node.target
    if getattr(target, "namespace", None) == "higher_order":
        # Such a call may only wrap an operator, as for one that writes in place.
        wrapped = [arg for arg in node.args if isinstance(arg, torch._ops.OpOverload)]
        return str(wrapped[0]) if wrapped else target.name()
    return str(target) if hasattr(target, "namespace") else target.__name__


def is_check(node: Any) -> bool:
    return getattr(node.target, "overloadpacket", None) in _CHECKS


def _is_bookkeeping(node: Any, has_gpu: bool) -> bool:
    """Whether it is no work on tensors, so that PyTorch running it is no news."""
    if is_check(node) or is_view(node) or changes_an_input(node) or node.meta.get(FOR_BACKWARD):
        return True
    tensors = tensors_in([example(n) for n in (node, *node.all_input_nodes)])
    numbers = all(t.ndim == 0 and t.device.type == "cpu" for t in tensors)
    return not tensors or (numbers and (has_gpu or not tensors_in(example(node))))


def _host_constants(calls: list[Any], support: Support) -> set[Any]:
    """The tensors on the CPU that depend on no input, no weight and no open size."""
    found: set[Any] = set()
    for node in calls:
        value, sources = example(node), node.all_input_nodes
        is_known = all(source in found or literal_of(source) is not None for source in sources)
        is_static = torch.is_tensor(value) and value.is_cpu and not symbols_of(value)
        if is_known and is_static and support.objection(node) is None:
            found.add(node)
    return found


def _uploads(node: Any, constants: set[Any]) -> bool:
    """Whether only constants cross to its GPU, as in a move there, or as the indices of a table."""
    device, sources = device_of(node), node.all_input_nodes
    return device.type == "cuda" and all(
        source in constants or all(t.device == device for t in tensors_in(example(source)))
        for source in sources
    )


class Plan:
    """`steps` are groups and nodes, in the order in which they run. `refused` are left to PyTorch
    for the given reasons, whatever the converters say."""

    def __init__(self, graph: fx.Graph, support: Support, refused: dict[Any, str]) -> None:
        self.graph = graph
        calls = [
            node
            for node in graph.nodes
            if node.op == "call_function"
            and node.target is not operator.getitem
            and not is_arithmetic(node)
        ]
        has_gpu = any(t.is_cuda for node in calls for t in tensors_in(example(node)))
        constants = _host_constants(calls, support) if has_gpu else set()

        def objection(node: Any) -> str | None:
            if node.meta.get(FOR_BACKWARD):
                return "it is kept for the backward pass"
            reason = refused.get(node) or (None if is_taken(node) else support.objection(node))
            if reason == MOVES and _uploads(node, constants):
                return None
            if not reason and has_gpu and device_of(node).type == "cpu" and node not in constants:
                return "it runs on the CPU"
            return reason

        reasons = {node: reason for node in calls if (reason := objection(node))}
        # A node that is left to PyTorch may be the one to give a symbol its value.
        while True:
            self.imported = {node for node in calls if node not in reasons}
            self.dependencies = Dependencies(graph, self.imported, constants)
            if not (unknown := [node for node in calls if self._lacks_a_size(node)]):
                break
            reasons[unknown[0]] = "nothing gives one of its sizes a value"
        self.fallbacks = [
            FallbackRow(node.name, name_of(node), reasons[node])
            for node in calls
            if node in reasons and not _is_bookkeeping(node, has_gpu)
        ]
        self.steps = self._ordered()

    def _lacks_a_size(self, node: Any) -> bool:
        symbols = symbols_of([example(n) for n in (node, *node.all_input_nodes)])
        return node in self.imported and not symbols <= self.dependencies.sources.keys()

    def _ordered(self) -> list[Any]:
        """A group stays open until one of its nodes needs what PyTorch makes of its results.

        PyTorch's calls keep their order, so random numbers are drawn as in eager mode.
        """
        steps: list[Any] = []
        group: Group | None = None
        inside: set[Any] = set()
        waiting: dict[Any, None] = {}
        dependencies = self.dependencies
        for node in self.graph.nodes:
            if node.op in ("placeholder", "output") or node in dependencies.floating:
                continue
            needs = dependencies.needs([node])
            producers = dependencies.producers(needs)
            is_ours = parent(node) in self.imported
            writes = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
            if is_ours and writes:  # PyTorch's calls that wait may still read the old value
                writes = node.args[0] in dependencies.needs(waiting)
            ends = writes or (not is_ours and communicates(node.target))
            if group and (ends or (is_ours and self._ends(group, node, producers, waiting))):
                steps += [group, *waiting]
                group, inside, waiting = None, set(), {}
            if is_ours:
                group = group or Group(device_of(parent(node)))
                group.nodes.append(node)
                inside.add(node)
            elif waiting or not inside.isdisjoint(producers):
                waiting[node] = None
            else:
                steps.append(node)
        return [*steps, group, *waiting] if group else steps

    @staticmethod
    def _ends(group: Group, node: Any, producers: set[Any], waiting: dict[Any, None]) -> bool:
        if node.target is operator.getitem:
            return False
        # A size that depends on data is checked before it is used.
        values = [example(n) for n in (node, *node.all_input_nodes) if example(n) is not None]
        unchecked = bool(waiting) and any(map(free_unbacked_symbols, values))
        return unchecked or group.device != device_of(node) or any(p in waiting for p in producers)
