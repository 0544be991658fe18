"""Says whether a node can be ours, by importing it alone and asking the partitioner."""

import operator
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from ...codegen.errors import Unsupported
from ...compiler.options import Options
from ...compiler.pipeline import explained
from ...patterns.graph.nodes import Graph
from .distributed.marks import LEFT_TO_PYTORCH
from .importer import Importer, call_of, example
from .layouts import is_dense
from .lowering import tensors_in
from .machine import options_on
from .sizes import SYMBOLIC, expression, symbols_of

_UNDECLARED_VIEWS = (torch.ops.aten._unsafe_view.default, torch.ops.aten.unsafe_split.Tensor)
MOVES = "it moves a tensor to other memory"
_HEAVY = ("matmul", "nn.attention", "nn.conv")
_ATTENDING = {"nn.softmax", "nn.attention", "nn.attention_bias"}


def is_view(node: Any) -> bool:
    """Whether its result shares memory with its first argument."""
    return getattr(node.target, "is_view", False) or node.target in _UNDECLARED_VIEWS


def device_of(node: Any) -> Any:
    return tensors_in(example(node))[0].device


def _signature(node: Any) -> Any:
    """Equal for calls that import alike."""

    def described(value: Any) -> Any:
        if torch.is_tensor(value):
            strides = value.stride() if value.layout == torch.strided else ()
            return value.dtype, value.device, *map(described, (*value.shape, *strides))
        return expression(value) if isinstance(value, SYMBOLIC) else repr(value)

    call = call_of(node)
    leaves, structure = pytree.tree_flatten((call.args, dict(call.kwargs), call.result))
    return node.target, str(structure), *map(described, leaves), *sorted(call.used)  # type: ignore[call-overload]


def _check_placement(node: Any) -> None:
    results = tensors_in(example(node))
    operands = tensors_in([example(source) for source in node.all_input_nodes])
    # PyTorch lets a number on the CPU meet tensors on any device.
    moved = [t for t in operands if t.ndim or t.device.type != "cpu"]
    devices = {tensor.device for tensor in (*results, *moved)}
    if len(devices) > 1 or node.kwargs.get("pin_memory"):
        raise Unsupported(MOVES)
    if any(device.type not in ("cpu", "cuda") for device in devices):
        raise Unsupported(f"it runs on {devices.pop()}")
    if any(tensor.is_neg() for tensor in results):
        raise Unsupported("its result is negated only when it is read")
    if node.meta.get("unbacked_bindings"):
        raise Unsupported("its result depends on the values in a tensor")


def strides_are_seen(node: Any) -> bool:
    """By the caller, or by an operator that reads memory by strides of its own."""
    return any(
        user.op == "output"
        or "as_strided" in str(user.target)
        or ((is_view(user) or user.target is operator.getitem) and strides_are_seen(user))
        for user in node.users
    )


def _needs_gaps(node: Any) -> bool:
    results = () if is_view(node) else tensors_in(example(node))
    has_gaps = any(not is_dense(r) or expression(r.storage_offset()) != 0 for r in results)
    return has_gaps and strides_are_seen(node)


def _alone(node: Any, beside_pytorch: bool) -> Any:
    importer, sources = Importer(beside_pytorch), node.all_input_nodes
    used = symbols_of([example(n) for n in (node, *sources)])
    symbols = sorted(used.difference(node.meta.get("unbacked_bindings", ())), key=str)
    if not all(symbol.is_integer for symbol in symbols):
        raise Unsupported("it needs a number that depends on the values in a tensor")
    importer.take_symbols(symbols)
    for source in sources:
        if torch.is_tensor(example(source)):
            importer.take(source, source.name)
    with importer.body():
        importer.add(node)
        values = filter(None, pytree.tree_leaves(importer.values[node]))
        importer.give(value.expr(importer.lowering) for value in values)
    return importer.builder.get()


def _why_no_region(node: Any, mod: Any, options: Options) -> str | None:
    """What no region takes would get a schedule without tensor cores."""
    _, report = explained(mod, options)
    reasons = [row.reason for row in report.left_behind]
    left = [row.reason for row in report.left_behind if row.operator.startswith(_HEAVY)]
    if left or not report.regions:
        return next(iter(left or reasons), "no region takes it")
    # Spelled out, its matmuls may be regions, with all of the scores in memory between them.
    attends = node.target is torch.ops.aten.scaled_dot_product_attention.default
    if attends and all(_ATTENDING.isdisjoint(row.operators) for row in report.regions):
        return next(iter(reasons), "no region takes it")
    return None


def _users_entries(options: Options) -> list[Any]:
    rules = options.rules()
    return [entry for entry in rules.entries if entry not in rules.own_entries(entry.backend)]


def heavy_left(mod: Any, options: Options) -> set[str]:
    """The names of the heavy bindings that no region takes."""
    _, report = explained(mod, options)
    return {row.binding for row in report.left_behind if row.operator.startswith(_HEAVY)}


class Support:
    """Remembers its answers, since the layers of a model repeat.

    A model without `options` has no PyTorch beside it. The nodes `on_trial` are heavy, and no entry
    takes them alone, for the reasons given; one may take them with their neighbours.
    """

    def __init__(self, options: Options | None = None) -> None:
        self._options, self._beside_pytorch = options, options is not None
        self._reasons: dict[Any, str | None] = {}
        self._doubts: dict[Any, str] = {}
        self.on_trial: dict[Any, str] = {}

    def objection(self, node: fx.Node) -> str | None:
        """Why a call cannot be imported, or is better left to PyTorch."""
        if not isinstance(node.target, torch._ops.OpOverload):
            return "it is no single operator on tensors"
        if LEFT_TO_PYTORCH in node.meta:
            return node.meta[LEFT_TO_PYTORCH]
        if node.target._schema.is_mutable:
            return "it writes in place"
        key = _signature(node)
        if key not in self._reasons or node.meta.get("unbacked_bindings"):
            self._reasons[key] = self._find_objection(node, key)
        if key in self._doubts:
            self.on_trial[node] = self._doubts[key]
        if self._reasons[key] is None and self._beside_pytorch and _needs_gaps(node):
            return "its result must have gaps in memory"
        return self._reasons[key]

    def _find_objection(self, node: fx.Node, key: Any) -> str | None:
        try:
            mod = _alone(node, self._beside_pytorch)
            if self._options is None:
                return None
            _check_placement(node)
            heavy = {n.op for n in Graph(mod["main"].body).nodes if n.op.startswith(_HEAVY)}
            options = options_on(device_of(node), self._options) if heavy else None
            if options is None or (reason := _why_no_region(node, mod, options)) is None:
                return None
        except Unsupported as error:
            return str(error)
        if any(heavy & e.operators and len(e.operators) > 1 for e in _users_entries(options)):
            self._doubts[key] = reason
            return None
        return reason
