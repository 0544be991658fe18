"""Runs at build time the kernels that read only constants.

TVM's `FoldConstant` builds them without the passes that keep a NaN, round and check indices.
"""

import functools
import math
from typing import Any

import tvm
from tvm import IRModule, ir, relax, tirx

from ..compiler.blame import TVM_ERRORS
from ..patterns.graph.nodes import Graph, Node
from ..patterns.pointwise.needs import LARGEST_FOLDED_FILL
from ..rewrites.bodies import reference, rewrite_bodies, with_values
from . import arithmetic
from .threads import has_launch

_ALIASES = ("alias", "item", "tuple", "match_cast", "memory.view")


def _static_shape(ty: Any) -> list[int] | None:
    if not isinstance(ty.shape, relax.ShapeExpr) or relax.analysis.tir_vars_in_type(ty):
        return None
    return list(map(int, ty.shape.values))


def _may_write(node: Node) -> bool:
    is_packed = node.op == "call" and isinstance(node.value.op, relax.ExternFunc)
    return is_packed or node.op in ("scope", "call_tir_inplace", "call_inplace_packed")


def _exposed(graph: Graph) -> set[Node]:
    """Whoever gets one of these might change it, and a constant would stay changed."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.escapes or any(
            _may_write(u) or (u.op in _ALIASES and u in found) for u in node.users
        ):
            found.add(node)
    return found


class _Folder:
    def __init__(self, mod: IRModule) -> None:
        self._mod = mod
        self._built = functools.cache(self._build)

    def _build(self, name: str) -> Any:
        kernel = self._mod[name]
        if (
            not isinstance(kernel, tirx.PrimFunc)
            or "target" in kernel.attrs
            or has_launch(kernel.body)
        ):
            return None
        alone = IRModule({"folded": kernel.with_attr("global_symbol", "folded")})
        try:
            with tvm.target.Target(arithmetic.CPU_TARGET) as cpu:
                return tirx.build(alone, cpu, pipeline=arithmetic.CPU_PIPELINE)["folded"]
        except TVM_ERRORS:
            return None  # a given kernel may call another, or CUDA's functions

    def _evaluated(self, node: Node, args: list[Any]) -> Any:
        is_tuple = isinstance(node.ty, relax.TupleType)
        types = list(node.ty.fields) if is_tuple else [node.ty]
        shapes = [shape for ty in types if (shape := _static_shape(ty)) is not None]
        if len(shapes) < len(types):
            return None
        is_fill = all(math.prod(arg.value.shape) == 1 for arg in args)
        if is_fill and sum(map(math.prod, shapes)) > LARGEST_FOLDED_FILL:
            return None
        if (kernel := self._built(str(node.args[0].value.name_hint))) is None:
            return None
        results = [tvm.runtime.empty(s, str(ty.dtype)) for s, ty in zip(shapes, types, strict=True)]
        try:
            kernel(*(arg.value for arg in args), *results)
        except IndexError:
            return None  # it is raised again if the call is ever reached
        constants = list(map(relax.const, results))
        return ir.Tuple(constants) if is_tuple else constants[0]

    def in_body(self, graph: Graph) -> Any:
        known: dict[Node, Any] = {}
        calls: dict[Node, Any] = {}
        exposed = _exposed(graph)

        def constant(node: Node) -> Any:
            return node.value if node.op == "constant" else known.get(node)

        for node in graph.nodes:
            value = None
            if node.op == "alias":
                value = constant(node.args[0])
            elif node.op == "item" and node.args[0] in known:
                value = known[node.args[0]].fields[node.value.index]
            elif node.op == "tensor_to_shape" and (sizes := constant(node.args[0])) is not None:
                calls[node] = relax.ShapeExpr(sizes.value.numpy().tolist())
            elif node.op == "call_tir" and len(node.args) == 2:
                args = node.args[1].args
                if node not in exposed and all(constant(arg) is not None for arg in args):
                    value = self._evaluated(node, list(map(constant, args)))
                if value is None and any(arg in known for arg in args):
                    inline = ir.Tuple([known.get(arg, reference(arg)) for arg in args])
                    call = node.value
                    calls[node] = ir.Call(call.op, [call.args[0], inline], call.attrs, call.ty_args)
            if value is not None:
                known[node] = value
        return with_values(graph, known | calls)


def folded(mod: IRModule) -> IRModule:
    return relax.transform.DeadCodeElimination()(rewrite_bodies(mod, _Folder(mod).in_body))
