"""What a rule answers: how one piece of an operator's result is computed."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from tvm import ir

from ..patterns.graph.nodes import Node
from .selections import WHOLE, Selection, selecting, without

Read = tuple[Node, Selection]


class Step(NamedTuple):
    """`build` makes the piece `held` of the pieces in `reads`. It may be more than was wanted."""

    held: Selection
    reads: Sequence[Read]
    build: Callable[..., Any]


Rule = Callable[[Node, Selection], Step]


def tensors_of(node: Node) -> list[Node]:
    return [leaf for leaf in node.leaves() if leaf.op != "literal"]


def call_with(node: Node, *values: Any) -> Any:
    """The node's call, on other tensors."""
    pending: Iterator[Any] = iter(values)

    def argument(arg: Node) -> Any:
        if arg.op == "tuple" and arg.var is None:
            return ir.Tuple(list(map(argument, arg.args)))
        return arg.value if arg.op == "literal" else next(pending)

    call = node.value
    return ir.Call(call.op, list(map(argument, node.args)), call.attrs, call.ty_args)


def whole(node: Node) -> Step:
    """The binding as it is written."""
    return Step(WHOLE, [(tensor, WHOLE) for tensor in tensors_of(node)], lambda *_: node.value)


def along_axes(
    node: Node,
    wanted: Selection,
    maps: Sequence[Mapping[int, int]],
    mixed: Sequence[int] = (),
    build: Callable[..., Any] | None = None,
) -> Step:
    """Of an operator that treats each position of an axis apart, except for the `mixed` axes.

    `maps` have, for each operand, its own axis for those of the result. It may be broadcast.
    """
    operands, shape = list(zip(tensors_of(node), maps, strict=True)), node.shape or ()
    held = without(wanted, *(axis % len(shape) for axis in mixed))
    for tensor, axes in operands:
        sizes = {axis: (tensor.shape or ())[axes[axis]] for axis in held if axis in axes}
        differing = (a for a, s in sizes.items() if s != shape[a] and (s.symbols or s.factor > 1))
        held = without(held, *differing)
    if not held:
        return whole(node)
    reads = [
        (tensor, selecting(tensor, {axes[axis]: held[axis] for axis in held if axis in axes}))
        for tensor, axes in operands
    ]
    return Step(held, reads, build or (lambda *values: call_with(node, *values)))


def from_the_right(node: Node, operand: Node) -> dict[int, int]:
    """The axes as broadcasting pairs them."""
    missing = len(node.shape or ()) - len(operand.shape or ())
    return {axis + missing: axis for axis in range(len(operand.shape or ())) if axis + missing >= 0}
