"""On the CPU, eager mode raises where an integer is divided by zero. On a GPU it does not look."""

import functools
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .importer import example, traced_call
from .lowering import tensors_in

aten, prims = torch.ops.aten, torch.ops.prims
_DIVISIONS = {
    aten.div, aten.floor_divide, aten.fmod, aten.remainder, prims.div, prims.fmod, prims.remainder,
}  # fmt: skip


def _may_divide_by_zero(node: Any) -> bool:
    if getattr(node.target, "overloadpacket", None) not in _DIVISIONS:
        return False
    result, divisor = example(node), fx.map_arg(node.args[1], example)
    is_whole = not (result.is_floating_point() or result.is_complex())
    return is_whole and (torch.is_tensor(divisor) or not statically_known_true(divisor != 0))


def _check(division: Any) -> None:
    call = functools.partial(traced_call, division.graph)
    # It has the result's shape and type, since nothing is divided if that is empty.
    divisors = call(aten.add.Tensor, call(aten.zeros_like.default, division), division.args[1])
    call(aten._assert_async.msg, call(aten.all.default, divisors), "ZeroDivisionError")


def check_divisors(module: Any) -> None:
    """Beside a GPU, the work on the CPU is PyTorch's, which looks by itself."""
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    nodes = [node for part in parts for node in part.graph.nodes]
    divisions = list(filter(_may_divide_by_zero, nodes))
    if divisions and all(tensor.is_cpu for tensor in tensors_in(list(map(example, nodes)))):
        for node in divisions:
            with node.graph.inserting_before(node.next), example(node).fake_mode:
                _check(node)
        for part in parts:
            part.recompile()
