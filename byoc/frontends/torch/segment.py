"""Consecutive nodes as one built function."""

from collections.abc import Container, Mapping, Sequence
from typing import Any

from torch import fx
from tvm import relax

from ...compiler.options import Options
from .calls import BuiltSegment, Interface, Result
from .importer import Importer, example
from .layouts import memory_order
from .machine import machine_for, options_on
from .sizes import expression
from .support import heavy_left
from .writes import is_taken


class Untaken(Exception):
    """These nodes must run in PyTorch, each for its reason."""

    def __init__(self, reasons: dict[Any, str]) -> None:
        self.reasons = reasons


class Segment(BuiltSegment):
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
        self.inputs = [*symbols, *tensors]
        orders = [memory_order(example(node)) for node in tensors]
        results = [Result.like(example(node)) for node in outputs]
        written = [tensors.index(node.args[0]) for node in filter(is_taken, nodes)]
        frozen = sum(node in weights for node in tensors) if options.frozen_weights else 0

        importer, marks = Importer(beside_pytorch=True), {}
        if symbols:
            importer.take_symbols(symbols)
        for node, order in zip(tensors, orders, strict=True):
            importer.take(node, node.name, order)
        with importer.body({"num_input": bool(symbols) + len(tensors) - frozen} if frozen else {}):
            for node in nodes:
                start = importer.mark() if node in on_trial else None
                importer.add(node, node in smoothed)
                if start:
                    marks[node] = start, importer.mark()
            values = zip(map(importer.expr, outputs), results, strict=True)
            importer.give(relax.op.permute_dims(v, r.order) if r.order else v for v, r in values)
        self.mod, self.options = importer.finish(), options_on(device, options)
        if marks and (left := heavy_left(self.mod, self.options)):
            names = importer.names()
            spans = {n: names[names.index(a) : names.index(b)] for n, (a, b) in marks.items()}
            if untaken := {n: on_trial[n] for n, span in spans.items() if left.intersection(span)}:
                raise Untaken(untaken)
        interface = Interface(device, len(symbols), orders, written, frozen, results)
        super().__init__(interface, machine_for(self.mod, device, self.options))
