"""Finds each query's first and last key in a mask that attention must read as a tensor.

The scores are then masked by those bounds too. That changes no weight, but a kernel skips the tiles
outside them. All heads and layers that share a mask share this survey of it.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from tvm import IRModule, ir, relax, runtime
from tvm.relax import op

from ..codegen.attention.spec import EVERY_KEY, FEW_QUERIES, LARGEST_COUNT
from ..codegen.errors import Unsupported
from ..codegen.expr.sizes import ONE, ZERO, product
from ..patterns.attention.bands import HIDING_FILL
from ..patterns.attention.feeds import Feed, feeds
from ..patterns.attention.lowering import Attention, attention_at
from ..patterns.attention.masks import ReadMask
from ..patterns.graph.nodes import Graph, Node
from ..patterns.region import known_shape
from .bodies import reference, rewrite_bodies, with_bindings

# With fewer keys there is little to skip, and with fewer heads the survey costs what it gains.
_FEWEST_KEYS, _FEWEST_HEADS = 512, 32
_IN_PLACE = ("where", "astype", "logical_not", "broadcast_to")


class _Survey(NamedTuple):
    """Of a tensor, which hides keys as a `Feed` with this `fill` does.

    A finite fill hides a key only while the `biases` that are also added stay far smaller.
    """

    mask: Node
    fill: float | None
    drops_on: bool
    biases: tuple[Node, ...]
    segment: int


def _number(value: float, dtype: str = "int32") -> Any:
    return relax.const(runtime.tensor(np.asarray(value, dtype)))


def _positions(mask: Node) -> Any:
    return op.arange(0, mask.ty.shape.values[-1], 1, "int32")


def _source(read: ReadMask) -> Feed:
    """The smallest tensor under the mask that has its rows and columns."""
    ways = feeds(read.use.feed, "mask", lambda node: node.op in _IN_PLACE)
    return next(
        w for w in ways if w is ways[-1] or (w.base.shape or ())[-2:] == read.use.shape[-2:]
    )


def _surveys(attention: Attention) -> Iterator[tuple[Node, _Survey, int]]:
    """Each masking step that is worth a survey, and how many heads share that."""
    form, reads = attention.form, attention.masks
    if any(read.bounds or read.band != EVERY_KEY for read in reads) or form.late_scale != 1:
        return
    for number, read in enumerate(reads):
        feed, matrix = _source(read), (attention.q.rows, attention.k.rows)
        shape = known_shape(feed.base)
        heads = product(read.use.shape).over(product(shape))
        if not read.accesses or shape[-2:] != matrix or ONE in matrix or heads is None:
            continue
        others = [other for other in reads if other is not read and other.accesses]
        biases: tuple[Node, ...] = ()
        if feed.fill == -math.inf:
            hides = not any(later.use.replaces for later in reads[number + 1 :])
        else:
            biases = tuple(other.accesses[0].feed.base for other in others)
            hides = (
                (feed.fill is None or feed.fill <= HIDING_FILL)
                and not (attention.steps and attention.steps.may_hide)
                and all(
                    bias.dtype != "bool" and bias.index < read.use.node.index for bias in biases
                )
                and all(other.accesses[0].row_stride == ZERO for other in others)
            )
        if hides:
            survey = _Survey(feed.base, feed.fill, feed.drops_on, biases, read.use.node.segment)
            yield read.use.node, survey, heads.factor
            return


def _bounds(survey: _Survey, emit: Any) -> tuple[Any, Any]:
    mask, keys = reference(survey.mask), emit(_positions(survey.mask))
    if survey.fill is None:
        values = emit(op.astype(mask, "float32"))
        hidden = emit(values < op.max(values, -1, True) + _number(HIDING_FILL, "float32"))
    else:
        hidden = mask if survey.drops_on else emit(op.logical_not(mask))
    first = emit(op.min(op.where(hidden, _number(LARGEST_COUNT), keys), -1, True))
    end = emit(op.max(op.where(hidden, _number(0), keys + _number(1)), -1, True))
    if survey.fill == -math.inf:
        return first, end
    # A row whose keys are all lowered alike weighs them all.
    limit = _number((survey.fill or HIDING_FILL) / -4, "float32")
    sizes = (op.max(op.abs(op.astype(reference(bias), "float32"))) for bias in survey.biases)
    hides = emit(functools.reduce(op.logical_and, (size < limit for size in sizes), first < end))
    return emit(op.where(hides, first, _number(0))), emit(
        op.where(hides, end, _number(LARGEST_COUNT))
    )


def _attention(softmax: Node) -> Attention | None:
    def free(node: Node) -> bool:
        return node.index >= 0 and node.segment == softmax.segment

    *_, queries, keys = (ONE, ONE, *(softmax.shape or ()))
    if not keys.symbols and keys.factor < _FEWEST_KEYS:
        return None
    # The kernel for few queries surveys its masks itself.
    if not queries.symbols and queries.factor <= FEW_QUERIES:
        return None
    try:
        attention = attention_at(softmax, free, free)
        return attention if attention and attention.region("") else None
    except Unsupported:
        return None


def _rewrite_body(graph: Graph) -> Any:
    uses: dict[_Survey, dict[Node, int]] = defaultdict(dict)
    for attention in filter(None, map(_attention, graph.by_op["nn.softmax"])):
        for node, survey, heads in _surveys(attention):
            uses[survey][node] = heads
    bindings: dict[Node, list[Any]] = defaultdict(list)
    builder = relax.BlockBuilder()

    def emit_before(node: Node, expr: Any) -> Any:
        if not isinstance(expr, ir.Call):
            return expr
        args = [emit_before(node, arg) for arg in expr.args]
        expr = builder.normalize(ir.Call(expr.op, args, expr.attrs))
        var = (relax.DataflowVar if node.in_dataflow else ir.Var)("key_bounds", expr.ty)
        bindings[node].append(relax.VarBinding(var, expr))
        return var

    for survey, heads_at in uses.items():
        if sum(heads_at.values()) < _FEWEST_HEADS:
            continue
        earliest = min(heads_at, key=lambda node: node.index)
        emit = functools.partial(emit_before, earliest)
        first, end = _bounds(survey, emit)
        keys = emit(_positions(survey.mask))
        within = emit(op.logical_and(keys >= first, keys < end))
        for node in heads_at:
            limited = op.where(within, node.value, _number(-math.inf, str(node.dtype)))
            bindings[node].append(relax.VarBinding(node.var, limited))
    return with_bindings(graph, bindings)


def rewrite(mod: IRModule) -> IRModule:
    return rewrite_bodies(mod, _rewrite_body)
