"""Consecutive nodes as one built function, from PyTorch's tensors to PyTorch's tensors."""

import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import torch
import tvm_ffi
from torch import fx
from tvm import relax

from ...compiler.options import Options
from ...compiler.signature import PREPARED_SUFFIX
from .frozen import FrozenWeights
from .importer import Importer, example
from .layouts import Order, faster_axes, inverse, memory_order
from .machine import machine_for, options_on
from .sizes import expression, settled
from .support import heavy_left
from .writes import is_taken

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


class Untaken(Exception):
    """These nodes must run in PyTorch, each for its reason."""

    def __init__(self, reasons: dict[Any, str]) -> None:
        self.reasons = reasons


class _Result:
    """How eager PyTorch lays out one result."""

    def __init__(self, tensor: Any) -> None:
        self.order, self._dtype = memory_order(tensor), tensor.dtype
        self._axes = inverse(self.order) if self.order else range(tensor.ndim)
        self._strides = [
            stride if isinstance(stride := settled(given), int) else axes
            for given, axes in zip(tensor.stride(), faster_axes(tensor), strict=True)
        ]

    def tensor(self, stored: Sequence[int], storage: Any) -> Any:
        shape = [stored[axis] for axis in self._axes]
        strides = [
            stride if isinstance(stride, int) else math.prod(shape[axis] or 1 for axis in stride)
            for stride in self._strides
        ]
        empty = torch.empty(0, dtype=self._dtype, device=storage.device)
        return empty.set_(storage, 0, shape, strides)


class Segment:
    """Call it with the values of `inputs`: symbols, then tensors, of which the weights are last."""

    def __init__(
        self,
        nodes: Sequence[Any],
        needs: Sequence[Any],
        outputs: Sequence[Any],
        weights: Container[Any],
        smoothed: Container[Any],
        on_trial: Mapping[Any, str],
        device: Any,
        options: Options,
    ) -> None:
        tensors = sorted((n for n in needs if isinstance(n, fx.Node)), key=weights.__contains__)
        sizes = {expression(size) for node in tensors for size in example(node).shape}
        symbols = [need for need in needs if not isinstance(need, fx.Node)]
        # Unless each size is a number or a symbol, the tensors alone may not tell the symbols.
        is_plain = all(size.is_Atom for size in sizes) and sizes.issuperset(symbols)
        symbols = [] if is_plain else symbols
        self.inputs, self._symbols = [*symbols, *tensors], len(symbols)
        self._orders = [memory_order(example(node)) for node in tensors]
        self._results = [_Result(example(node)) for node in outputs]
        self._device = device
        self._written = [tensors.index(node.args[0]) for node in filter(is_taken, nodes)]
        frozen = sum(node in weights for node in tensors) if options.frozen_weights else 0

        importer, marks = Importer(beside_pytorch=True), {}
        if symbols:
            importer.take_symbols(symbols)
        for node, order in zip(tensors, self._orders, strict=True):
            importer.take(node, node.name, order)
        with importer.body({"num_input": bool(symbols) + len(tensors) - frozen} if frozen else {}):
            for node in nodes:
                start = importer.mark() if node in on_trial else None
                importer.add(node, node in smoothed)
                if start:
                    marks[node] = start, importer.mark()
            values = zip(map(importer.expr, outputs), self._results, strict=True)
            importer.give(relax.op.permute_dims(v, r.order) if r.order else v for v, r in values)
        self.mod, self.options = importer.finish(), options_on(device, options)
        if marks and (left := heavy_left(self.mod, self.options)):
            names = importer.names()
            spans = {n: names[names.index(a) : names.index(b)] for n, (a, b) in marks.items()}
            if untaken := {n: on_trial[n] for n, span in spans.items() if left.intersection(span)}:
                raise Untaken(untaken)
        self._machine = machine_for(self.mod, device, self.options)
        self._frozen = FrozenWeights(self._machine, frozen, self._readable) if frozen else None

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
        results = self._machine.results(name, [*sizes, *tensors])
        for at in copies:
            order = self._orders[at]
            given[at].data.copy_(tensors[at].permute(inverse(order)) if order else tensors[at])
        return [
            layout.tensor(*result) for layout, result in zip(self._results, results, strict=True)
        ]
