"""Brings a top-k and a sort, with what follows them, into the forms that their regions take."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from tvm import IRModule
from tvm.relax import op

from ..codegen.errors import Unsupported
from ..codegen.expr.sizes import ONE
from ..patterns.graph.elementwise import ELEMENTWISE
from ..patterns.graph.nodes import Graph, Node
from ..patterns.graph.views import RESHAPES, VIEWS
from ..patterns.graph.walks import upstream
from ..patterns.pointwise.writes import ANY_ORDER, WRITE
from ..patterns.routing.counting_sort import stated_range, takes_range
from ..patterns.routing.top_k import check_rows
from ..patterns.routing.users import INDICES, is_along_rows
from . import simplify
from .bodies import rewrite_bodies
from .ranges import Ranges
from .replacing import Replacements

_CHEAP = ELEMENTWISE | VIEWS | {"arange", "zeros"}
_PASS_ON = ("alias", "match_cast", "tuple")


def _cheap_sources(*nodes: Node) -> set[Node]:
    reached = upstream(nodes, lambda node: node.args if node.op in _CHEAP else ())
    return {node for node in reached if node.op in _CHEAP}


def _spell_top_k(graph: Graph, edits: Replacements) -> None:
    for top in graph.by_op.get("topk", ()):
        (data,), attrs, k = top.args, top.attrs, int(top.attrs.k)
        is_pair = attrs.ret_type == "both"
        if is_pair and (top.escapes or any(user.op != "item" for user in top.users)):
            continue
        is_plain = is_along_rows(top) and str(attrs.dtype) in INDICES
        with suppress(Unsupported):
            if is_plain and data.shape and 0 < k <= data.shape[-1].factor:
                check_rows(data, k)
                axis, x = len(data.shape) - 1, edits.read(data)
                order = op.argsort(x, axis, bool(attrs.largest), str(attrs.dtype))
                indices = op.strided_slice(order, [axis], [0], [k], assume_inbound=True)
                parts = op.gather_elements(x, indices, axis), indices
                for item in top.users if is_pair else ():
                    edits.set(item, parts[item.value.index], [top])
                if not is_pair:
                    edits.set(top, parts[attrs.ret_type == "indices"])


def _drop_decided_choices(graph: Graph, edits: Replacements) -> None:
    """Such as the wrap of an index that is never negative, or the mask of experts past the last."""
    ranges = Ranges(graph)
    for where in graph.by_op.get("where", ()):
        # One that is returned or may be written must stay a tensor of its own.
        is_read = all(u.segment == where.segment and u.op not in _PASS_ON for u in where.users)
        if is_read and not where.escapes and (holds := ranges.decided(where)) is not None:
            kept = where.args[1 if holds else 2]
            if kept.shape and kept.shape == where.shape:
                edits.set(where, edits.read(kept), _cheap_sources(*where.args))


def _state_ranges(graph: Graph, edits: Replacements) -> None:
    """A region's spec follows from its own operators, so the range becomes one of them."""
    ranges = Ranges(graph)
    for order in graph.by_op.get("argsort", ()):
        keys = order.args[0]
        low, high = ranges.of(keys, order)
        is_own = keys.index >= 0 and keys.op != "argsort"
        if is_own and not stated_range(order) and takes_range(order, low, high):
            edits.set(keys, op.clip(keys.value, int(low), int(high)))


def _order_of_rows(indices: Node) -> Node | None:
    """The counting sort that a scatter's indices repeat along all axes but their first."""
    column = indices.args[0] if indices.op == "broadcast_to" else indices
    order, shape = column, indices.shape or ()
    while order.op in RESHAPES:
        order = order.args[0]
    is_column = order.shape == shape[:1] and column.shape == (*shape[:1], *[ONE] * len(shape[1:]))
    return order if is_column and order.op == "argsort" and stated_range(order) else None


def _counts_up(node: Node) -> bool:
    if node.op == "constant" and len(node.shape or ()) == 1:
        values = node.value.value.numpy()
        return np.array_equal(values, np.arange(len(values)))
    return node.op == "arange" and [arg.scalar() for arg in node.args[::2]] == [0, 1]


def _gather_instead(graph: Graph, edits: Replacements) -> None:
    """To scatter all rows by an order is to gather them by its inverse, which the sort knows."""
    for scatter in graph.by_op.get(WRITE, ()):
        data, indices, rows = scatter.args
        overwrites = str(scatter.attrs.reduction) in ("update", ANY_ORDER)
        is_whole = data.shape == indices.shape == rows.shape and int(scatter.attrs.axis) == 0
        order = _order_of_rows(indices) if overwrites and is_whole else None
        if order and order.segment == scatter.segment:
            value = op.argsort(edits.read(order), 0, False, "int64")
            if rows.dtype != "int64" or not _counts_up(rows):
                value = op.take(edits.read(rows), value, 0, "fast")
            edits.set(scatter, value, _cheap_sources(*scatter.args))


def rewrite(mod: IRModule) -> IRModule:
    def by(step: Callable[[Graph, Replacements], None]) -> Callable[[Graph], Any]:
        def in_body(graph: Graph) -> Any:
            edits = Replacements(graph)
            if graph.by_op.get("argsort") or graph.by_op.get("topk"):
                step(graph, edits)
            return edits.body()

        return in_body

    given = mod
    for step in (
        _spell_top_k, _drop_decided_choices, _state_ranges, _gather_instead, _drop_decided_choices,
    ):  # fmt: skip
        mod = rewrite_bodies(mod, by(step))
    return mod if mod.same_as(given) else simplify.rewrite(mod)
