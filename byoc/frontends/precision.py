"""Decides which steps of a model that is converted to 16 bits stay in fp32.

Inputs, looked-up rows and the results of products and norms are taken to fit 16 bits, and so are
their sums, maxima and views. All other arithmetic is fp32, and is rounded only where a product or
the model's result reads it. A product is fp32 itself if an operand is known to be far from 1.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import IntEnum

import ml_dtypes
import numpy as np
from tvm import relax

from ..codegen.expr.operators import Trait, having
from ..codegen.expr.sizes import ONE, product
from ..patterns.graph.nodes import Graph, Node
from ..patterns.graph.views import VIEWS

_WIDE = "float32"
_ATTENTION = {"nn.attention", "nn.attention_bias", "nn.attention_var_len"}
LINEAR = {"matmul", *(f"nn.conv{rank}d{kind}" for rank in "123" for kind in ("", "_transpose"))}
PRODUCTS = LINEAR | _ATTENTION
NORMS = {f"nn.{kind}_norm" for kind in ("layer", "rms", "batch", "group", "instance")}
MOVES = {
    *VIEWS, "match_cast", "tuple", "item", "strided_slice", "split", "concat", "stack", "flip",
    "tile", "repeat", "take", "gather_elements", "gather_nd", "index_tensor", "tril", "triu",
    "nn.pad", "shape_of", "zeros_like", "ones_like",
}  # fmt: skip
# Rounding their operands is the same as rounding their result.
_SELECTIONS = {
    *MOVES, *having(Trait.PICKS), "max", "min",
    "nn.max_pool1d", "nn.max_pool2d", "nn.max_pool3d",
}  # fmt: skip
SUMS = {"add", "subtract"}
_ORDINARY = {
    *_SELECTIONS, *SUMS, *NORMS, *having(Trait.GATES),
    *(f"nn.{kind}_pool{rank}d" for kind in ("avg", "adaptive_avg") for rank in "123"),
}  # fmt: skip
_GROWING = {*having(Trait.GROWS), "variance", "prod", "cumprod", "cumsum"}
_BOUNDING = {*NORMS, *_ATTENTION, *having(Trait.BOUNDED), "nn.softmax", "nn.log_softmax"}
FAR = 256.0


class _Fit(IntEnum):
    """Which of a constant's numbers keep all their bits in the new type."""

    NOT_THE_LARGEST = 0
    THE_LARGEST = 1
    ALL = 2


@dataclass(frozen=True)
class Step:
    """The types of a binding's operands, of what it computes, and of what its readers get."""

    operands: str
    result: str
    stored: str


@dataclass(frozen=True)
class Expected:
    """Of a weight that is a parameter: the bounds of its largest magnitude, or None for any.

    If it `fits`, it may be rounded. If it `scales`, it may take a value as far from 1 as is safe.
    """

    bounds: tuple[float, float] | None
    fits: bool = False
    scales: bool = False


def _magnitudes(constant: Node) -> np.ndarray:
    data = constant.value.value.numpy() if constant.op == "constant" else constant.scalar() or 0
    sizes = np.abs(np.asarray(data, np.float32))
    return sizes[(sizes > 0) & (sizes < math.inf)]


def _holds_floats(node: Node) -> bool:
    return "float" in str(node.dtype) or isinstance(node.ty, relax.TupleType)


def _is_outer(matmul: Node) -> bool:
    return matmul.op == "matmul" and (matmul.args[0].shape or ())[-1:] == (ONE,)


def _is_silu(node: Node) -> bool:
    pairs = (node.args, node.args[::-1]) if node.op == "multiply" else ()
    return any(gate.op == "sigmoid" and gate.args[0] is x for x, gate in pairs)


def _terms(total: Node) -> float:
    if total.shape is None or total.args[0].shape is None:
        return math.inf
    count = product(total.args[0].shape).over(product(total.shape))
    return math.inf if count is None or count.symbols else count.factor


class Plan:
    """`steps` has the bindings that depend on activations. The others, such as rotary angles, keep
    their type. `inputs` gives the type in which each parameter of the type `source` arrives,
    but for the `weights`, which count as constants."""

    def __init__(
        self,
        graph: Graph,
        source: str,
        dtype: str,
        inputs: dict[Node, str],
        weights: Mapping[Node, Expected],
    ) -> None:
        self._source, self._dtype = source, dtype
        self.steps = {node: Step(given, given, given) for node, given in inputs.items()}
        self._gains: dict[Node, float] = {}
        self._fits: dict[Node, _Fit] = {}  # of the constants and their views
        self._scaled = {weight for weight, expected in weights.items() if expected.scales}
        for weight, expected in weights.items():
            self._fits[weight] = _Fit.THE_LARGEST if expected.fits else _Fit.NOT_THE_LARGEST
            self._gains[weight] = 1.0 if expected.bounds else math.inf
        self._rounded: set[Node] = set()  # each reader would round them anyway
        for node in reversed(graph.nodes):
            if all(map(self._rounds, node.users)):
                self._rounded.add(node)
        for node in graph.nodes:
            self._add(node)
        for node, step in self.steps.items():
            readers = {self.steps[user].operands for user in node.users}
            if node.op in LINEAR and readers == {_WIDE} and not node.escapes:
                self.steps[node] = replace(step, result=_WIDE, stored=_WIDE)

    def _rounds(self, reader: Node) -> bool:
        if reader.op == "astype":
            return self._source != _WIDE
        return reader.op in PRODUCTS or (reader.op in _SELECTIONS and reader in self._rounded)

    def _add(self, node: Node) -> None:
        operands = list(filter(_holds_floats, node.leaves()))
        for arg in operands:
            if arg.op == "constant" and arg not in self._fits:
                self._read_constant(arg)
        self._gains[node] = self._gain(node, operands)
        if node.op not in _BOUNDING and node.op not in LINEAR and self._scaled & {*operands}:
            self._scaled.add(node)
        has_weights = any(arg in self._fits for arg in operands)
        starts = node.op == "take" or (node.op in LINEAR and not _is_outer(node))
        is_active = any(arg in self.steps for arg in node.leaves())
        if is_active or (starts and has_weights and node.dtype == self._source):
            self.steps[node] = self._step(node, operands)
        elif node.op in _SELECTIONS and has_weights and all(a in self._fits for a in operands):
            self._fits[node] = min(self._fits[arg] for arg in operands)

    def _fit(self, sizes: np.ndarray) -> _Fit:
        limits = ml_dtypes.finfo(self._dtype)
        low, high = float(limits.smallest_normal), float(limits.max)
        if not sizes.size or low <= sizes.min() <= sizes.max() <= high:
            return _Fit.ALL
        return _Fit.THE_LARGEST if low <= sizes.max() <= high else _Fit.NOT_THE_LARGEST

    def _read_constant(self, constant: Node) -> None:
        sizes = _magnitudes(constant)
        self._fits[constant] = self._fit(sizes)
        is_matrix = sum(size != ONE for size in constant.shape or ()) > 1
        self._gains[constant] = (
            1 if is_matrix and self._fits[constant] else sizes.max(initial=0).item()
        )

    def _gain(self, node: Node, operands: list[Node]) -> float:
        """How much larger than an ordinary value it may be; 0 if that is not known."""
        gains = [self._gains.get(arg, 1.0) for arg in operands]
        if node.op in _BOUNDING or not gains or (node.op in LINEAR and self._are_near(*gains)):
            return 1.0
        if node.op in _GROWING or (node.op == "multiply" and node.args[0] is node.args[1]):
            return math.inf
        if node.op in ("sqrt", "rsqrt", "power"):
            exponent = node.args[1].scalar() if node.op == "power" else 0.5
            return 1.0 if exponent is not None and abs(exponent) <= 1 else math.inf
        if node.op in ("multiply", "divide", "sum", *LINEAR):
            factor = _terms(node) if node.op == "sum" else gains[1]
            gain = gains[0] / (factor or 1) if node.op == "divide" else gains[0] * factor
            # A weight's scale uses up the room: no second factor is known to stay within it.
            scaled = sum(arg in self._scaled for arg in operands)
            if scaled > 1 or (scaled and gain != 1):
                return math.inf
            return 1.0 if math.isnan(gain) else gain
        varying = [gain for gain, arg in zip(gains, operands, strict=True) if arg.scalar() is None]
        if node.op == "where":  # an ELU picks `exp` only where that is small
            return min(varying or gains)
        return max(gains if node.op in SUMS else varying or gains)

    def _are_near(self, *gains: float) -> bool:
        """bfloat16 has the range of fp32."""
        return self._dtype != "float16" or all(not g or 1 / FAR <= g <= FAR for g in gains)

    def _is_narrow(self, arg: Node, reader: Node) -> bool:
        if arg in self.steps:
            return self.steps[arg].stored == self._dtype
        if arg.op == "literal":
            return reader.op != "clip" or self._fit(_magnitudes(arg)) == _Fit.ALL
        # Beside larger weights, the loss of a tiny one does not show.
        least = _Fit.THE_LARGEST if reader.op in (*MOVES, *SUMS, *NORMS) else _Fit.ALL
        return self._fits.get(arg, _Fit.NOT_THE_LARGEST) >= least

    def _step(self, node: Node, operands: list[Node]) -> Step:
        narrow, wide = Step(self._dtype, self._dtype, self._dtype), Step(_WIDE, _WIDE, _WIDE)
        if self._source != _WIDE and self._dtype != "float16":  # the range does not shrink
            return narrow
        if node.op in PRODUCTS:
            return (
                narrow if self._are_near(*(self._gains.get(a, 1) for a in operands[:3])) else wide
            )
        is_near = self._are_near(self._gains[node])
        if node.op == "astype":
            return narrow if is_near and self._source != _WIDE else wide
        is_rounded = is_near and (node in self._rounded or node.op in NORMS or _is_silu(node))
        adds_number = node.op in SUMS and any(arg.scalar() is not None for arg in operands)
        may_be_narrow = is_rounded or (node.op in _ORDINARY and not adds_number)
        # A batch norm's variance may be beyond the type's range.
        if may_be_narrow and node.op != "nn.batch_norm":
            leaves = [arg for arg in node.leaves() if arg.op == "literal" or _holds_floats(arg)]
            if all(self._is_narrow(arg, node) for arg in leaves):
                return narrow
        return replace(wide, stored=self._dtype) if is_rounded else wide
