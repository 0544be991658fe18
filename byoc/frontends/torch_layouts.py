"""Tensors whose axes lie in another order in memory, such as `channels_last` ones.

TVM takes row-major tensors only. It gets such a tensor with its axes in the order of memory, and
the graph permutes them back, which a region then folds into its strides.
"""

import math
from typing import Any

from tvm import relax

Order = tuple[int, ...] | None


def _example(size: Any) -> int:
    """Read without a guard on the symbol."""
    return size if isinstance(size, int) else size.node.hint or 0


def memory_order(tensor: Any) -> Order:
    """The axes from the slowest to the fastest; None if they are in order, overlap or have gaps."""
    sizes, strides = list(map(_example, tensor.shape)), list(map(_example, tensor.stride()))
    long = [axis for axis, size in enumerate(sizes) if size != 1]
    moved = sorted(long, key=lambda axis: -strides[axis])
    dense = (math.prod(sizes[axis] for axis in moved[at + 1 :]) for at in range(len(moved)))
    if moved == long or [strides[axis] for axis in moved] != list(dense):
        return None
    places = dict(zip(long, moved, strict=True))
    return tuple(places.get(axis, axis) for axis in range(len(sizes)))


def as_stored(tensor: Any, order: Order) -> Any:
    return tensor if order is None else tensor.permute(order)


def as_declared(builder: Any, parameter: Any, order: Order) -> Any:
    if order is None:
        return parameter
    return builder.emit(relax.op.permute_dims(parameter, list(map(order.index, range(len(order))))))
