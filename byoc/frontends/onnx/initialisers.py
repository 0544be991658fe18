"""A model's initialisers as a file of weights holds them, and as parameters."""

import functools
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from tvm.relax import op

from ...codegen.errors import ByocError, Unsupported
from ...weights.stored import Stored
from ...weights.table import Entry
from .external import external_span
from .graphs import PACKED, live_nodes, subgraphs
from .site import Site
from .structure import structure_among
from .values import constant, dtype_named


@dataclass(frozen=True)
class Weight:
    """`number` is the type in ONNX, and `dims` the shape there."""

    entry: Entry
    number: int
    dims: list[int]

    def value(self, site: Site, param: Any) -> Any:
        """Safetensors has no integers of 4 bits, so those are ONNX's bytes, two numbers in each."""
        if self.number not in PACKED:
            return param
        count, rows = math.prod(self.dims), self.dims[:-1]
        pairs = [*rows, self.dims[-1] // 2] if rows and not self.dims[-1] % 2 else [-(-count // 2)]
        shifted = op.right_shift(site.reshape(param, [*pairs, 1]), constant([0, 4], "uint8"))
        codes = site.emit(op.bitwise_and(shifted, constant(15, "uint8")))
        if count % 2:
            codes = site.window(site.reshape(codes, [count + 1]), 0, 0, count)
        codes = site.reshape(codes, self.dims)
        if PACKED[self.number] == "uint8":
            return codes
        biased = site.typed(site.emit(op.bitwise_xor(codes, constant(8, "uint8"))), "int8")
        return site.emit(biased - constant(8, "int8"))


def _graphs(graph: Any) -> Iterator[Any]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _graphs(inner)


def _nodes(graph: Any) -> Iterator[Any]:
    for node in live_nodes(graph):
        for inner in subgraphs(node):
            yield from _nodes(inner)
        yield node


def _inline_pieces(tensor: Any, size: int) -> list[np.ndarray]:
    fault = f"the data of {tensor.name} does not fit its shape and type"
    try:
        if not tensor.HasField("raw_data"):
            tensor = onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor))
    except (ValueError, TypeError) as error:
        raise ByocError(fault) from error
    if len(data := tensor.raw_data) != size:
        raise ByocError(fault)
    return [np.frombuffer(data, np.uint8)]


def _stored(tensor: Any, model: Path) -> Stored:
    fault = f"the data of {tensor.name} does not fit its shape and type"
    if min(tensor.dims, default=0) < 0:
        raise ByocError(fault)
    if tensor.data_type in PACKED:
        dtype, shape = "uint8", [-(-math.prod(tensor.dims) // 2)]
    else:
        dtype, shape = dtype_named(tensor.data_type), list(tensor.dims)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not onnx.external_data_helper.uses_external_data(tensor):
        return Stored(dtype, tuple(shape), functools.partial(_inline_pieces, tensor, size))
    file, offset, length = external_span(tensor, model)
    if length != size:
        raise ByocError(fault)
    return Stored.in_file(dtype, shape, file, offset)


def stored_tensors(graph: Any, model: Path) -> dict[str, Stored]:
    """Those of its branches and loops too. One name may stand for several only if they are small
    parts of the structure, which are then left out."""
    graphs = list(_graphs(graph))
    names = Counter(
        name
        for each in graphs
        for name in {
            *(value.name for value in (*each.initializer, *each.input)),
            *(name for node in each.node for name in node.output),
        }
    )
    tensors = {}
    for tensor in (tensor for each in graphs for tensor in each.initializer):
        # A model that reads a tensor of another type is refused when it is imported.
        with suppress(Unsupported):
            tensors[tensor.name] = _stored(tensor, model)
    twice = {name: tensor for name, tensor in tensors.items() if names[name] > 1}
    if twice and (weights := twice.keys() - structure_among(twice, list(_nodes(graph)))):
        raise ByocError(
            f"its weights cannot lie outside: {min(weights)} names tensors in several graphs"
        )
    return {name: tensor for name, tensor in tensors.items() if name not in twice}


def take_weights(graph: Any, tensors: dict[str, Stored]) -> tuple[list[Weight], list[Entry]]:
    """Removes the weights from the graphs. Gives those, and the structure that the graphs read."""
    nodes = list(_nodes(graph))
    readers: dict[str, set[str]] = {y.name: {"output"} for g in _graphs(graph) for y in g.output}
    for node in nodes:
        for name in node.input:
            readers.setdefault(name, set()).add(node.op_type)
    structure = structure_among({n: t for n, t in tensors.items() if n in readers}, nodes)
    weights, entries = [], []
    for each in list(_graphs(graph)):
        taken = set()
        for tensor in each.initializer:
            if (stored := tensors.get(name := tensor.name)) is None:
                continue
            is_refused = tensor.data_type in PACKED and readers.get(name) != {"DequantizeLinear"}
            if name in structure:
                entries.append(Entry.of_structure(name, stored))
            elif name not in readers:
                taken.add(name)
            elif not is_refused:
                taken.add(name)
                entry = Entry([name], stored.dtype, list(stored.shape))
                weights.append(Weight(entry, tensor.data_type, list(tensor.dims)))
        for values in (each.initializer, each.input):
            for at in reversed(range(len(values))):
                if values[at].name in taken:
                    del values[at]
    return weights, entries
