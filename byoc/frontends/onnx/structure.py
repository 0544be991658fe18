"""Tells the initialisers that are weights from those that are part of the model's structure.

ONNX stores both alike. Neither choice can give a wrong value: the importer cannot read a weight,
and a library refuses a file in which the structure differs. But a shape must be known, and regions
know a norm or an attention by its numbers.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ...weights.stored import Stored
from .folding import COMPUTES, MOVES
from .values import MOST_KNOWN

_FOLDED = {*MOVES, *COMPUTES, "Cast", "CastLike", "Constant", "Identity", "Slice"}
# The first input that is a setting of the operator.
_SETTINGS = {
    "Clip": 1, "Dropout": 1, "OneHot": 1, "Pad": 1, "Pow": 1, "Range": 0, "Resize": 1,
    "Upsample": 1,
}  # fmt: skip
_PICKING = {"Equal", "Expand", "Max", "Min", "Where"}
_ARITHMETIC = {"Add", "Div", "Mul", "Sub"}
_FORMULAS = {"Erf", "Pow", "Reciprocal", "ReduceMean", "Softmax", "Sqrt", "Tanh"}
_VIEWS = {"Cast", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_REACH = 3  # operators, from one of a formula to the farthest of its numbers
_BIASED = {"Conv", "Gemm", "MatMul"}
_QUANTISED = ("DequantizeLinear", "QGemm", "QLinear")
_MASKED = ("Add", "Attention", "Slice")
_MASKING = -1e4
_INDICES = (onnx.TensorProto.INT32, onnx.TensorProto.INT64, onnx.TensorProto.BOOL)


def _is_mask(tensor: Stored) -> bool:
    """Whether it only keeps and hides scores."""
    hides = False
    for piece in tensor.pieces():
        values = piece.view(tensor.dtype).astype(np.float32)
        if not ((values == 0) | (values <= _MASKING)).all():
            return False
        hides |= bool(values.any())
    return hides


def _near_formulas(nodes: Sequence[Any], constants: set[str]) -> set[str]:
    """The results of the nodes that are within reach of a formula, either way. Views are free."""
    origins: dict[str, str] = {}
    touching = []
    for node in nodes:
        if node.op_type in _VIEWS:
            origins[node.output[0]] = origins.get(node.input[0], node.input[0])
        else:
            names = {origins.get(name, name) for name in (*node.input, *node.output)}
            touching.append((node, names - constants))
    near = [(node, names) for node, names in touching if node.op_type in _FORMULAS]
    for _ in range(_REACH):
        reached = set[str]().union(*(names for _, names in near))
        near = [(node, names) for node, names in touching if not reached.isdisjoint(names)]
    return {name for node, _ in near for name in node.output}


class _Uses:
    def __init__(self, nodes: Sequence[Any], tensors: Mapping[str, Stored]) -> None:
        self._tensors = tensors
        self._producers = {name: node.op_type for node in nodes for name in node.output}
        self._uses: dict[str, list[tuple[Any, int]]] = defaultdict(list)
        # For each value that an import with constants works out, the initialisers behind it.
        known = {name: {name} for name, t in tensors.items() if math.prod(t.shape) <= MOST_KNOWN}
        for node in nodes:
            read = [name for name in node.input if name][
                : 1 if node.op_type == "CastLike" else None
            ]
            to_index = any(a.name == "to" and a.i in _INDICES for a in node.attribute)
            if node.op_type in _FOLDED and not to_index and all(name in known for name in read):
                known[node.output[0]] = set[str]().union(*(known[name] for name in read))
                continue
            for at, name in enumerate(node.input):
                for source in known.get(name, {name} & tensors.keys()):
                    self._uses[source].append((node, at))
        self._in_formulas = _near_formulas(nodes, known.keys() | tensors.keys() | {""})

    def _takes_a_number(self, node: Any, tensor: Stored) -> bool:
        is_bias = node.op_type == "Add" and bool(tensor.shape)
        if is_bias and any(self._producers.get(name) in _BIASED for name in node.input):
            return False
        is_near = node.op_type in _ARITHMETIC and node.output[0] in self._in_formulas
        return is_near or node.op_type in _PICKING

    def is_structure(self, name: str) -> bool:
        tensor, uses = self._tensors[name], self._uses[name]
        count = math.prod(tensor.shape)
        if tensor.dtype in ("int64", "bool") or not count:
            return True
        if count > MOST_KNOWN:
            is_masked = any(node.op_type in _MASKED for node, _ in uses)
            return is_masked and "float" in tensor.dtype and _is_mask(tensor)
        if tensor.dtype == "int32":
            return not uses or not all(node.op_type.startswith(_QUANTISED) for node, _ in uses)
        return any(
            at >= _SETTINGS.get(node.op_type, math.inf)
            or (node.op_type == "Cast" and "float" in tensor.dtype)
            or (count == 1 and self._takes_a_number(node, tensor))
            for node, at in uses
        )


def structure_among(tensors: Mapping[str, Stored], nodes: Sequence[Any]) -> set[str]:
    """`nodes` are those of all graphs, each behind those whose results it reads."""
    return set(filter(_Uses(nodes, tensors).is_structure, tensors))
