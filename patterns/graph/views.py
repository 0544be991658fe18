"""Operators that only rearrange a tensor, which a kernel reads through strides instead."""

import itertools
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.sizes import ONE, ZERO, Layout, Mode, Shape, Size, coalesce
from ..region import known_shape
from .nodes import Node, listed

RESHAPES = frozenset({"reshape", "expand_dims", "squeeze", "flatten", "alias"})
VIEWS = RESHAPES | {"permute_dims", "broadcast_to"}
_FEEDERS = VIEWS | {"astype"}
_LONGEST_CHAIN = 16


def under_views(node: Node) -> Node:
    while node.op in VIEWS:
        node = node.args[0]
    return node


def chain_within(node: Node, inside: Container[Node]) -> list[Node]:
    """The views and casts of a region that lead to `node`, then the tensor under them."""
    chain = [node]
    while chain[-1].op in _FEEDERS and chain[-1] in inside:
        chain.append(chain[-1].args[0])
    return chain


def free_chains(node: Node, segment: int) -> Iterator[list[Node]]:
    """Each chain, as in `chain_within`, that a new region could copy; the longest first."""
    chain = [node]
    while (
        chain[-1].op in _FEEDERS
        and chain[-1].owner is None
        and chain[-1].segment == segment
        and len(chain) < _LONGEST_CHAIN
    ):
        chain.append(chain[-1].args[0])
    for length in range(len(chain), 0, -1):
        yield chain[:length]


def permutation(node: Node) -> list[int]:
    """Of a `permute_dims`: for each of its axes, that of its argument."""
    axes, rank = node.attrs.axes, len(known_shape(node))
    return [*range(rank)][::-1] if axes is None else [int(axis) % rank for axis in listed(axes)]


def layout_of(chain: list[Node], of_last: Layout | None = None) -> Layout:
    """Where the elements of the chain's first node lie in its last, or in what that views."""
    layout = of_last or Layout.contiguous(known_shape(chain[-1]))
    for node in reversed(chain[:-1]):
        shape = known_shape(node)
        if node.op in ("reshape", "broadcast_to") and node.args[1].op != "literal":
            raise Unsupported(
                f"the shape of {node.name} is computed at run time", Cause.RUN_TIME_VALUE
            )
        if node.op == "permute_dims":
            layout = layout.permute(permutation(node))
        elif node.op == "broadcast_to":
            layout = layout.broadcast(shape)
        else:
            layout = layout.reshape(shape)
    return layout


class Window(NamedTuple):
    """A layout that starts inside its tensor, at the sum of `offset`."""

    offset: tuple[Size, ...]
    layout: Layout


def _integers(node: Node) -> list[int]:
    values = [field.scalar() for field in node.args] if node.op == "tuple" else [node.scalar()]
    if None in values:
        raise Unsupported("the bounds of a slice are known only at run time", Cause.RUN_TIME_VALUE)
    return [int(value) for value in values if value is not None]


def _cuts(node: Node, shape: Shape) -> Iterator[tuple[int, int, int]]:
    """The axis, start and step of each cut that takes `node` out of a tensor of `shape`."""
    if node.op == "item":
        split = node.args[0]
        axis = int(split.attrs.axis)
        earlier = split.ty.fields[: node.value.index]
        if shape[axis].symbols:
            raise Unsupported(f"{split.name} splits an axis of symbolic size", Cause.SYMBOLIC_SIZE)
        yield axis, sum(int(part.shape.values[axis]) for part in earlier), 1
    elif node.op == "take":
        if node.attrs.axis is None or node.args[1].shape != ():
            raise Unsupported(f"{node.name} gathers")
        yield int(node.attrs.axis), _integers(node.args[1])[0], 1
    else:
        axes, starts = _integers(node.args[1]), _integers(node.args[2])
        steps = _integers(node.args[4]) if len(node.args) > 4 else [1] * len(axes)
        yield from zip(axes, starts, steps, strict=True)


def sliced(node: Node, window: Window) -> Window:
    """`node`, a part of a split, a strided slice or one index, from the window of its source."""
    shape, axes, offset = window.layout.shape, window.layout.axes(), list(window.offset)
    result = known_shape(node)
    for axis, start, step in _cuts(node, shape):
        count = ONE if node.op == "take" else result[axis]
        if (start, step, count) == (0, 1, shape[axis]):
            continue
        static = not (count.symbols or shape[axis].symbols) and len(axes[axis]) <= 1
        inside = start >= 0 and step > 0 and start + (count.factor - 1) * step < shape[axis].factor
        if not (static and inside):
            raise Unsupported(f"no stride reads the slice {node.name}")
        stride = axes[axis][0].stride if axes[axis] else ZERO
        offset += [stride * Size(start)] if start else []
        axes[axis] = (Mode(count, stride * Size(step)),)
    return Window(tuple(offset), Layout(result, coalesce(mode for axis in axes for mode in axis)))


def layout_within(chain: Sequence[Node]) -> Layout:
    """The reverse of `layout_of`: where the last node's elements lie in the first, its view."""
    layout = Layout.contiguous(known_shape(chain[0]))
    for node, source in itertools.pairwise(chain):
        if node.op == "permute_dims":
            order = permutation(node)
            layout = layout.permute([order.index(axis) for axis in range(len(order))])
        else:
            layout = layout.reshape(known_shape(source))
    return layout
