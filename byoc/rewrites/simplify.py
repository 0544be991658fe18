"""Sees through operators that do nothing, and makes one of each chain of views or casts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tvm_ffi
from tvm import IRModule, ir, relax

from ..patterns.graph.nodes import Graph, Node
from ..patterns.graph.views import RESHAPES, permutation
from .bodies import reference, rewrite_bodies, with_bindings, with_values

_FLOATS = ("float16", "bfloat16", "float32", "float64")
_EXACT_CASTS = {
    *(("bool", wide) for wide in (*_FLOATS, "int8", "uint8", "int32", "int64")),
    *((small, wide) for small in ("int8", "uint8") for wide in ("int32", "int64")),
    *((narrow, wide) for narrow in _FLOATS[:2] for wide in _FLOATS[2:]),
    ("int32", "int64"),
    ("float32", "float64"),
}
# These may write, keep or send the very tensor that they are given.
_OPAQUE = (
    "alias", "call", "ccl.", "invoke", "item", "make_closure", "match_cast", "memory.", "scope",
    "tuple",
)  # fmt: skip


class Step(NamedTuple):
    """A node as one operator on `source`; without `op`, as `source` itself."""

    source: Node
    op: str | None = None
    axes: tuple[int, ...] = ()


def _has_shape_of(source: Node, node: Node) -> bool:
    """As TVM sees it too: it cannot multiply sums out, so the shapes further on would be lost."""
    if source.shape != node.shape:
        return False
    is_plain = all(size.degree < 2 or len(size.terms) < 2 for size in node.shape or ())
    return is_plain or tvm_ffi.structural_equal(source.ty.shape, node.ty.shape)


class _Simplifier:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._steps: dict[Node, Step] = {}

    def _source(self, node: Node, user: Node) -> Node:
        """What `user` can read in place of `node`."""
        step = self._steps.get(node)
        return step.source if step and not step.op and node.segment == user.segment else node

    def _before(self, node: Node, op: str) -> Step:
        """The step ahead of `node` if it is an `op` too, or else just `node`'s argument."""
        source = self._source(node.args[0], node)
        step = self._steps.get(source)
        return step if step and step.op == op and source.segment == node.segment else Step(source)

    def _reshaping(self, node: Node) -> Step | None:
        if node.op == "alias":
            return Step(self._source(node.args[0], node))
        op = "broadcast_to" if node.op == "broadcast_to" else "reshape"
        if node.shape is None or any(arg.op != "literal" for arg in node.args[1:]):
            return None
        source = self._before(node, op).source
        return Step(source, None if _has_shape_of(source, node) else op)

    def _permuting(self, node: Node) -> Step | None:
        if node.shape is None:
            return None
        identity, axes = tuple(range(len(node.shape))), tuple(permutation(node))
        before = self._before(node, "permute_dims")
        if before.op:
            axes = tuple(before.axes[axis] for axis in axes)
        return Step(before.source) if axes == identity else Step(before.source, node.op, axes)

    def _casting(self, node: Node) -> Step | None:
        source, first = self._source(node.args[0], node), self._before(node, "astype").source
        if (first.dtype, source.dtype) in _EXACT_CASTS:
            source = first
        return Step(source, None if source.dtype == node.dtype else "astype")

    def _scaling(self, node: Node) -> Step | None:
        for value, factor in (node.args, node.args[::-1])[: 1 + (node.op != "divide")]:
            fits = (
                node.shape is not None and value.dtype == node.dtype and _has_shape_of(value, node)
            )
            if factor.op == "constant" and fits and factor.scalar() == 1:
                return Step(self._source(value, node))
        return None

    def _rule(self, op: str) -> Callable[[Node], Step | None] | None:
        if op in RESHAPES or op == "broadcast_to":
            return self._reshaping
        if op in ("multiply", "divide", "logical_and"):
            return self._scaling
        return {"permute_dims": self._permuting, "astype": self._casting}.get(op)

    def run(self) -> Any:
        graph = self._graph
        rules = {op: self._rule(op) for op in graph.by_op}
        values: dict[Node, Any] = {}
        reads: dict[Node, list[Node]] = {}
        for node in graph.nodes:
            rule = rules[node.op]
            step = rule(node) if rule and node.dtype else None
            if step:
                self._steps[node] = step
            if node.op.startswith(_OPAQUE):
                continue
            if step and step.op and step.source is not self._source(node.args[0], node):
                values[node], reads[node] = _expression(node, step), [step.source]
            else:
                leaves = node.leaves()
                sources = [self._source(leaf, node) for leaf in leaves]
                if sources != leaves:
                    values[node], reads[node] = self._rebuilt(node), sources
        if not values:
            return graph.body
        return with_values(graph, values | dict.fromkeys(self._unused(reads)))

    def _rebuilt(self, node: Node) -> Any:
        def argument(arg: Node) -> Any:
            if arg.op == "tuple" and arg.var is None:
                return ir.Tuple([argument(field) for field in arg.args])
            return reference(self._source(arg, node))

        args, call = [argument(arg) for arg in node.args], node.value
        return ir.Call(call.op, args, call.attrs, call.ty_args, ret_ty=node.ty)

    def _unused(self, reads: dict[Node, list[Node]]) -> list[Node]:
        """The steps that have lost their last reader."""
        needed: set[Node] = set()
        unused = []
        for node in reversed(self._graph.nodes):
            if node in self._steps and node.users and not (node.escapes or node in needed):
                unused.append(node)
            else:
                needed.update(reads[node] if node in reads else node.leaves())
        return unused


def _expression(node: Node, step: Step) -> Any:
    source = reference(step.source)
    if step.op == "permute_dims":
        return relax.op.permute_dims(source, list(step.axes))
    if step.op == "astype":
        return relax.op.astype(source, node.dtype)
    return getattr(relax.op, str(step.op))(source, node.ty.shape)


def _calls_out_of_casts(graph: Graph) -> Any:
    """No entry could match a call that is written inside a `match_cast`."""
    bindings = {}
    for cast in (n for n in graph.by_op.get("match_cast", ()) if isinstance(n.value, ir.Call)):
        own = (relax.DataflowVar if cast.in_dataflow else ir.Var)(cast.name, cast.value.ty)
        bindings[cast] = [
            relax.VarBinding(own, cast.value),
            relax.MatchCast(cast.var, own, cast.binding.ty),
        ]
    return with_bindings(graph, bindings)


def rewrite(mod: IRModule) -> IRModule:
    return rewrite_bodies(
        rewrite_bodies(mod, _calls_out_of_casts), lambda graph: _Simplifier(graph).run()
    )
