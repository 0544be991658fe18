"""Brings the products of a mixture of experts into the form that a grouped matmul takes."""

from typing import Any

from tvm import IRModule
from tvm.relax import op

from ..codegen.expr.sizes import ONE, Size
from ..patterns.graph.nodes import Graph, Node
from ..patterns.graph.views import RESHAPES, under_views
from .bodies import rewrite_bodies
from .replacing import Replacements


def _masked(node: Node) -> Node | None:
    """The tensor of which a `where` sets whole rows to one number."""
    if node.op != "where" or (node.args[0].shape or ())[-1:] != (ONE,):
        return None
    kept = [arg for arg in node.args[1:] if arg.scalar() is None]
    return kept[0] if len(kept) == 1 and kept[0].shape == node.shape else None


def _is_grouped_product(node: Node) -> bool:
    while node.op in RESHAPES:
        node = node.args[0]
    return node.op == "matmul" and under_views(node.args[1]).op == "take"


def _cut_first(split: Node, edits: Replacements) -> None:
    """Cuts a product in two ahead of the masks on its rows, so that the halves are a gated pair."""
    masks, source = list[Node](), split.args[0]
    while len(source.users) == 1 and not source.escapes and (kept := _masked(source)):
        masks.insert(0, source)
        source = kept
    parts, shape = split.users, source.shape
    if not (masks and shape and _is_grouped_product(source)) or split.escapes or shape[-1].symbols:
        return
    half, odd = divmod(shape[-1].factor, 2)
    are_halves = all(p.op == "item" and p.shape == (*shape[:-1], Size(half)) for p in parts)
    is_movable = all(node.segment == source.segment for node in (*masks, *parts))
    if odd or len(split.ty.fields) != 2 or not are_halves or not is_movable:
        return
    for part in parts:
        first = part.value.index * half
        value = op.strided_slice(edits.read(source), [len(shape) - 1], [first], [first + half])
        for mask in masks:
            value = op.where(*(value if a is _masked(mask) else edits.read(a) for a in mask.args))
        edits.set(part, value, [split, *masks])


def _weights_last(matmul: Node, edits: Replacements) -> None:
    """A looked-up matrix times a column is that column, as a row, times the transpose."""
    take, column = matmul.args
    if take.op != "take" or any(len(n.shape or ()) != 3 for n in (take, take.args[0], column)):
        return
    is_column = matmul.shape and matmul.shape[2] == ONE and matmul.shape[1] != ONE
    if is_column and take.attrs.axis in (0, -3):
        sides = (op.permute_dims(edits.read(side), [0, 2, 1]) for side in (column, take))
        edits.set(matmul, op.reshape(op.matmul(*sides, matmul.dtype), matmul.ty.shape))


def rewrite(mod: IRModule) -> IRModule:
    def in_body(graph: Graph) -> Any:
        edits = Replacements(graph)
        for matmul in graph.by_op.get("matmul", ()):
            _weights_last(matmul, edits)
        for split in graph.by_op.get("split", ()):
            _cut_first(split, edits)
        return edits.body()

    return rewrite_bodies(mod, in_body)
