"""The inputs that a graph changes: each ends in a `copy_` of its whole new value.

A segment takes that over, and its build then computes the value in the input's own memory.
"""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from .importer import example
from .layouts import is_dense
from .lowering import tensors_in
from .sizes import expression
from .support import Support, is_view, strides_are_seen
from .windows import with_one_assignment

aten = torch.ops.aten
_TAKEN = "byoc_takes_the_write"


def changes_an_input(node: Any) -> bool:
    return node.target is aten.copy_.default and node.args[0].op == "placeholder"


def is_taken(node: Any) -> bool:
    """Whether it is such a `copy_`, and a segment can do it."""
    return isinstance(node, fx.Node) and _TAKEN in node.meta


def _readers(node: Any) -> Iterator[Any]:
    for user in node.users:
        yield user
        if is_view(user) or user.target is operator.getitem:
            yield from _readers(user)


def _described(tensor: Any) -> Any:
    return tensor.dtype, tensor.device, *map(expression, tensor.shape)


def _is_ours(value: Any, support: Support) -> bool:
    while value.op == "call_function" and not hasattr(value.target, "_schema"):
        value = value.args[0]  # one of several results
    if value.op != "call_function" or support.objection(value):
        return False
    return not is_view(value) or _is_ours(value.args[0], support)


def take_over(graph: fx.Graph, support: Support) -> None:
    """Each moves up to its value, so that one segment has both; later nodes then read the input."""
    writes = list(filter(changes_an_input, graph.nodes))
    has_gpu = writes and any(t.is_cuda for n in graph.nodes for t in tensors_in(example(n)))
    for write in writes:
        target, tensor = write.args[0], example(write.args[0])
        fits = is_dense(tensor) and _described(tensor) == _described(example(write.args[1]))
        if not fits or tensor.is_cuda != has_gpu:
            continue
        value = with_one_assignment(write.args[1])
        readers = [n for n in _readers(target) if n is not write and n.op != "output"]
        if not _is_ours(value, support) or any(reader > write for reader in readers):
            continue
        max([value, *readers]).append(write)
        write.meta[_TAKEN] = True
        strides = (list(map(expression, t.stride())) for t in (tensor, example(value)))
        if next(strides) == next(strides) and not strides_are_seen(value):
            value.replace_all_uses_with(write, lambda user, write=write: user > write)
