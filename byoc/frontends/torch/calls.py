"""The call of a built segment, from PyTorch's tensors to PyTorch's tensors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import tvm_ffi

from ...compiler.signature import PREPARED_SUFFIX
from .frozen import FrozenWeights
from .layouts import Order, faster_axes, inverse, memory_order
from .machine import Machine
from .sizes import settled

_ALIGNMENT = 64  # what TVM's kernels assume


def _readable(tensor: Any, order: Order, device: Any) -> Any:
    """The tensor for TVM. Only one that has gaps, another order or no alignment is copied."""
    if order is not None:
        tensor = tensor.permute(order)
    if not (address := tensor.data_ptr()) or not tensor.numel():
        # PyTorch calls any strides of an empty tensor contiguous, and TVM only these.
        strides = [math.prod(tensor.shape[axis + 1 :]) for axis in range(tensor.ndim)]
        return tensor.new_empty_strided(tensor.shape, strides, device=device).zero_()
    if tensor.is_cpu and device.type != "cpu":
        # Unlike a copy from the host, this does not wait, and can be captured.
        return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
    if address % _ALIGNMENT or not tensor.is_contiguous() or tensor.is_neg():
        return tensor.clone(memory_format=torch.contiguous_format)
    return tensor


class Result(NamedTuple):
    """How eager PyTorch lays out one result. A stride is a number, or the axes that it spans."""

    dtype: Any
    order: Order
    axes: Sequence[int]
    strides: list[int | list[int]]

    @staticmethod
    def like(tensor: Any) -> "Result":
        order = memory_order(tensor)
        strides = [
            stride if isinstance(stride := settled(given), int) else axes
            for given, axes in zip(tensor.stride(), faster_axes(tensor), strict=True)
        ]
        axes = inverse(order) if order else list(range(tensor.ndim))
        return Result(tensor.dtype, order, axes, strides)

    def tensor(self, stored: Sequence[int], storage: Any) -> Any:
        shape = [stored[axis] for axis in self.axes]
        strides = [
            stride if isinstance(stride, int) else math.prod(shape[axis] or 1 for axis in stride)
            for stride in self.strides
        ]
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, 0, shape, strides)


class Interface(NamedTuple):
    """The arguments are `symbols` numbers, and then a tensor for each of `orders`.

    Of the tensors, those at `written` are changed, and the last `frozen` are frozen weights.
    """

    device: Any
    symbols: int
    orders: list[Order]
    written: list[int]
    frozen: int
    results: list[Result]


class BuiltSegment:
    def __init__(self, interface: Interface, machine: Machine) -> None:
        self.interface, self.machine = interface, machine
        self._device, self._symbols, self._orders, self._written, frozen, self._results = interface
        self._frozen = FrozenWeights(machine, frozen, self._readable) if frozen else None

    def _readable(self, tensors: Sequence[Any]) -> list[Any]:
        """Of the last tensors among the inputs."""
        orders, device = self._orders[len(self._orders) - len(tensors) :], self._device
        return [_readable(t, order, device) for t, order in zip(tensors, orders, strict=True)]

    def __call__(self, *args: Any) -> list[Any]:
        given = args[self._symbols :]
        name, tensors = "main", self._readable(given)
        # Where the machine writes to a copy, that goes back afterwards.
        copies = [at for at in self._written if tensors[at].data_ptr() != given[at].data_ptr()]
        if self._frozen and (prepared := self._frozen.prepared(given, tensors)) is not None:
            name, tensors = name + PREPARED_SUFFIX, prepared
        sizes = [tvm_ffi.Shape(args[: self._symbols])] if self._symbols else []
        results = self.machine.results(name, [*sizes, *tensors])
        for at in copies:
            order = self._orders[at]
            given[at].data.copy_(tensors[at].permute(inverse(order)) if order else tensors[at])
        return [
            layout.tensor(*result) for layout, result in zip(self._results, results, strict=True)
        ]
