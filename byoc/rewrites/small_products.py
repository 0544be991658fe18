"""Spells a large batch of tiny matmuls as sums, since each would take a whole tile of the GEMM."""

from typing import Any

from tvm import IRModule
from tvm.relax import op

from ..codegen.expr.sizes import product
from ..codegen.pointwise.schedule import TYPICAL_SIZE
from ..patterns.attention.lowering import fusable_attention
from ..patterns.graph.nodes import Graph, Node
from ..patterns.graph.views import under_views
from .bodies import reference, rewrite_bodies, with_values

_FLOATS = ("float16", "bfloat16", "float32")
_MOST_TERMS, _FEWEST_MATRICES = 4096, 1024


def _is_tiny(node: Node) -> bool:
    left, right = (arg.shape or () for arg in node.args)
    if min(len(left), len(right)) < 2 or any(n.dtype not in _FLOATS for n in (node, *node.args)):
        return False
    terms, matrices = product((left[-2], *right[-2:])), product(right[:-2]).at(TYPICAL_SIZE)
    return not terms.symbols and 0 < terms.factor <= _MOST_TERMS and matrices >= _FEWEST_MATRICES


def _is_of_experts(node: Node) -> bool:
    weights = under_views(node.args[1])
    return weights.op == "take" and weights.attrs.axis == 0


def _in_attention(graph: Graph) -> set[Node]:
    found = filter(None, map(fusable_attention, graph.by_op["nn.softmax"]))
    return {node for attention in found for node in attention.region("").nodes}


def _as_sum(node: Node) -> Any:
    left, right = (op.astype(reference(arg), "float32") for arg in node.args)
    terms = op.multiply(op.expand_dims(left, -1), op.expand_dims(right, -3))
    return op.astype(op.sum(terms, -2), node.dtype)


def _in_body(graph: Graph) -> Any:
    tiny = [node for node in graph.by_op["matmul"] if _is_tiny(node) and not _is_of_experts(node)]
    kept = _in_attention(graph) if tiny else ()
    return with_values(graph, {node: _as_sum(node) for node in tiny if node not in kept})


def rewrite(mod: IRModule) -> IRModule:
    return rewrite_bodies(mod, _in_body)
