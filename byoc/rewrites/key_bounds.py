"""Finds each query's first and last key in a mask that attention must read as a tensor.

The scores are then masked by those bounds too. That changes no weight, but a kernel skips the tiles
outside them. Where the bounds say all that a row of the mask does, the kernel does not read it.
All heads and layers that share a mask share this survey of it.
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
from ..codegen.expr.dtypes import DTYPES
from ..codegen.expr.sizes import ONE, ZERO, Shape, product
from ..patterns.attention.bands import HIDING_FILL
from ..patterns.attention.feeds import Feed, feeds
from ..patterns.attention.forms import MaskUse
from ..patterns.attention.lowering import Attention, fusable_attention
from ..patterns.attention.masks import ReadMask
from ..patterns.graph.nodes import Graph, Node
from ..patterns.region import known_shape
from .bodies import reference, rewrite_bodies, with_bindings

# With fewer keys there is little to skip, and with fewer heads the survey costs what it gains.
_FEWEST_KEYS, _FEWEST_HEADS_PER_BYTE = 512, 8
_OPERATOR = "nn.attention_bias"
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


def _surveys(attention: Attention) -> Iterator[tuple[MaskUse, _Survey, int]]:
    """Each masking step that is worth a survey, and how many heads share that."""
    form, reads = attention.form, attention.masks
    is_limited = form.causal != "none" or any(r.bounds or r.band != EVERY_KEY for r in reads)
    # An operator's bias takes one mask, and the bounds are to be that.
    is_full = len(reads) > 1 and form.first.op == _OPERATOR
    if is_limited or is_full or form.late_scale != 1:
        return
    for number, read in enumerate(reads):
        feed, matrix = _source(read), (attention.q.rows, attention.k.rows)
        shape = known_shape(feed.base)
        heads = product(read.use.shape).over(product(shape))
        if not read.accesses or shape[-2:] != matrix or ONE in matrix or heads is None:
            continue
        # Numbers that differ from head to head are a bias, which leaves no key plainly open.
        if feed.fill is None and len(shape) > 2 and shape[-3] != ONE:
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
            yield read.use, survey, heads.factor
            return


def _bounds(survey: _Survey, emit: Any) -> tuple[Any, Any, Any]:
    """Each query's first key, the one behind its last, and whether all between are left open."""
    mask, keys = reference(survey.mask), emit(_positions(survey.mask))
    is_open = _number(1)
    if survey.fill is None:
        values = emit(op.astype(mask, "float32"))
        is_open = op.astype(op.equal(values, _number(0, "float32")), "int32")
        mask = emit(values < op.max(values, -1, True) + _number(HIDING_FILL, "float32"))

    def where_seen(value: Any, otherwise: int) -> Any:
        choices = value, _number(otherwise)
        return op.where(mask, *choices[:: -1 if survey.fill is None or survey.drops_on else 1])

    first = emit(op.min(where_seen(keys, LARGEST_COUNT), -1, True))
    end = emit(op.max(where_seen(keys, -1), -1, True) + _number(1))
    if survey.fill != -math.inf:
        # A row whose keys are all lowered alike weighs them all.
        limit = _number((survey.fill or HIDING_FILL) / -4, "float32")
        sizes = (op.max(op.abs(op.astype(reference(bias), "float32"))) for bias in survey.biases)
        tame = [emit(size < limit) for size in sizes]
        hides = emit(functools.reduce(op.logical_and, tame, first < end))
        first = emit(op.where(hides, first, _number(0)))
        end = emit(op.where(hides, end, _number(LARGEST_COUNT)))
    return first, end, emit(op.sum(where_seen(is_open, 0), -1, True) >= end - first)


def _lengths(anchor: Node) -> Shape:
    """Those of the queries and of the keys."""
    if anchor.op == "nn.softmax":
        return (ONE, ONE, *(anchor.shape or ()))[-2:]
    return tuple(arg.shape[1] if arg.shape else ONE for arg in anchor.args[:2])


def _attention(anchor: Node) -> Attention | None:
    queries, keys = _lengths(anchor)
    if not keys.symbols and keys.factor < _FEWEST_KEYS:
        return None
    # The kernel for few queries surveys its masks itself.
    if not queries.symbols and queries.factor <= FEW_QUERIES:
        return None
    return fusable_attention(anchor)


def _limited(use: MaskUse, survey: _Survey, within: Any, is_plain: Any) -> Any:
    """The masking step, with the bounds behind it, and in its place for the rows that are plain."""
    node, operand = use.node, use.feed.base
    mask = reference(operand)
    # A mask that was broadcast would look like a bias of each head.
    if product(known_shape(operand)) == product(known_shape(survey.mask)):
        neutral = _number(use.replaces and not use.feed.drops_on, str(operand.dtype))
        mask = op.where(is_plain, neutral, mask)

    def bounded(value: Any, dtype: str | None) -> Any:
        return op.where(within, value, _number(-math.inf, str(dtype)))

    args = [mask if arg is operand else reference(arg) for arg in node.args]
    if node.op != _OPERATOR:
        return bounded(ir.Call(node.value.op, args, node.attrs), node.dtype)
    return ir.Call(node.value.op, [*args[:3], bounded(mask, operand.dtype)], node.attrs)


def _rewrite_body(graph: Graph) -> Any:
    uses: dict[_Survey, dict[MaskUse, int]] = defaultdict(dict)
    anchors = *graph.by_op["nn.softmax"], *graph.by_op[_OPERATOR]
    for attention in filter(None, map(_attention, anchors)):
        for use, survey, heads in _surveys(attention):
            uses[survey][use] = heads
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
        if sum(heads_at.values()) < _FEWEST_HEADS_PER_BYTE * DTYPES[str(survey.mask.dtype)].bytes:
            continue
        earliest = min((use.node for use in heads_at), key=lambda node: node.index)
        emit = functools.partial(emit_before, earliest)
        first, end, is_plain = _bounds(survey, emit)
        keys = emit(_positions(survey.mask))
        within = emit(op.logical_and(keys >= first, keys < end))
        for use in heads_at:
            limited = _limited(use, survey, within, is_plain)
            bindings[use.node].append(relax.VarBinding(use.node.var, limited))
    return with_bindings(graph, bindings)


def rewrite(mod: IRModule) -> IRModule:
    return rewrite_bodies(mod, _rewrite_body)
