"""For each operator: which pieces of its operands give a piece of its result.

A rule never communicates, and it may give more than is wanted. So whatever a plan asks for, the
values are right; only the work is not shared.
"""

from collections.abc import Callable
from typing import Any

from tvm import DataType, ir, relax
from tvm.relax import op

from ..codegen.expr.operators import by_relax_name
from ..patterns.graph.nodes import Node
from ..patterns.graph.views import permutation
from ..remainder import writes
from . import moves
from .selections import Selection, extent, selecting, shape_of, sizes_of, without
from .steps import Rule, Step, along_axes, call_with, from_the_right, tensors_of, whole

ANNOTATION = "dist.annotate_sharding"
ELEMENTWISE = frozenset({*by_relax_name(), "astype"})
REDUCTIONS = frozenset({"sum", "mean", "max", "min", "prod", "variance", "std", "argmax", "argmin"})
NORMS = frozenset({"nn.layer_norm", "nn.rms_norm"})
_STATE = writes.state(relax.const(0), 0).args[0].global_symbol
_SCANS = ("nn.softmax", "nn.log_softmax", "cumsum", "cumprod", "sort", "argsort", "flip")


def _rank(node: Node) -> int:
    return len(shape_of(node))


def _axes(given: Any, rank: int) -> list[int]:
    """None stands for all."""
    if given is None:
        return list(range(rank))
    return [int(axis) % rank for axis in (given if hasattr(given, "__len__") else [given])]


def _mixing(mixed: Callable[[Node], list[int]]) -> Rule:
    def rule(node: Node, wanted: Selection) -> Step:
        maps = [from_the_right(node, tensor) for tensor in tensors_of(node)]
        return along_axes(node, wanted, maps, mixed(node))

    return rule


def _identity(node: Node, wanted: Selection) -> Step:
    """The emitter casts the piece of a `match_cast`."""
    before, after = shape_of(node.args[0]), shape_of(node)
    is_plain = len(node.args) == 1 and len(before) == len(after)
    held = {axis: kept for axis, kept in wanted.items() if is_plain and before[axis] == after[axis]}
    if not held and node.op != ANNOTATION:
        return whole(node)
    return Step(held, [(node.args[0], held)], lambda x: x)


def _shaped(node: Node, wanted: Selection) -> Step:
    """Of an operator that is given its result's shape."""
    at = int(node.op == "broadcast_to")
    if node.args[at].op != "literal":
        return whole(node)
    step = along_axes(node, wanted, [from_the_right(node, x) for x in tensors_of(node)])

    def build(*values: Any) -> Any:
        args = [*values[:at], relax.ShapeExpr(sizes_of(node, step.held)), *values[at:]]
        return ir.Call(node.value.op, args, node.attrs)

    return step._replace(build=build) if step.held else step


def _permute(node: Node, wanted: Selection) -> Step:
    return along_axes(node, wanted, [dict(enumerate(permutation(node)))])


def _stack(node: Node, wanted: Selection) -> Step:
    axis = int(node.attrs.axis or 0) % _rank(node)
    own = {a: a - (a > axis) for a in range(_rank(node)) if a != axis}
    return along_axes(node, wanted, [own] * len(tensors_of(node)), [axis])


def _reduction(node: Node, wanted: Selection) -> Step:
    rank = _rank(node.args[0])
    others = [axis for axis in range(rank) if axis not in _axes(node.attrs.axis, rank)]
    own = others if node.attrs.keepdims else range(len(others))
    return along_axes(node, wanted, [dict(zip(own, others, strict=True))])


def _norm(node: Node, wanted: Selection) -> Step:
    maps = [from_the_right(node, node.args[0]), *[{}] * (len(node.args) - 1)]
    return along_axes(node, wanted, maps, _axes(node.attrs.axes, _rank(node)))


def _padded_axes(node: Node) -> list[int]:
    return [at // 2 for at, width in enumerate(node.attrs.pad_width) if int(width)]


def _scaled(node: Node, wanted: Selection) -> Step:
    """Of `quantize` and `dequantize`, whose scales lie along one axis."""
    data, *others = node.args
    if any(_rank(other) > 1 for other in others):
        return whole(node)
    axis = int(node.attrs.axis) % _rank(node)
    maps = [from_the_right(node, data), *({axis: 0} if _rank(x) else {} for x in others)]
    return along_axes(node, wanted, maps)


def _view(node: Node, wanted: Selection) -> Step:
    """As another type of the same width."""
    source, offset = node.args[0], node.args[3]
    widths = {DataType(tensor.dtype).itemsize for tensor in (node, source)}
    if len(widths) > 1 or source.shape != node.shape or offset.op != "tuple":
        return whole(node)
    return Step(wanted, [(source, wanted)], lambda x: op.memory.view(x, dtype=node.dtype))


def taken_axis(take: Node) -> int | None:
    given, rank = take.attrs.axis, _rank(take.args[0])
    return int(given or 0) % rank if given is not None or rank == 1 else None


def _take(node: Node, wanted: Selection) -> Step:
    table, indices = node.args
    if (axis := taken_axis(node)) is None:
        return whole(node)
    added = _rank(indices)
    maps = [{a + (added - 1) * (a > axis): a for a in range(_rank(table)) if a != axis}]
    maps += [{axis + a: a for a in range(added)}] * (indices.op != "literal")
    return along_axes(node, wanted, maps)


def _by_element(node: Node, wanted: Selection) -> Step:
    """Of a gather or a scatter, whose operands may differ in size but do not stretch."""
    axis, tensors = int(node.attrs.axis) % _rank(node), tensors_of(node)
    uneven = [a for a in wanted if any(shape_of(x)[a] != shape_of(node)[a] for x in tensors)]
    return along_axes(node, wanted, [from_the_right(node, x) for x in tensors], [axis, *uneven])


def inner_axes(matmul: Node) -> tuple[int, int]:
    """Those that it sums over."""
    left, right = map(_rank, matmul.args)
    return left - 1, max(right - 2, 0)


def _matmul(node: Node, wanted: Selection) -> Step:
    ranks, maps = list(map(_rank, node.args)), []
    batch = max(*ranks, 2) - 2
    for side, rank in enumerate(ranks):
        axes = {batch - (rank - 2) + axis: axis for axis in range(rank - 2)}
        own = {_rank(node) - 1: rank - 1} if side else {batch: rank - 2}
        maps.append(axes | (own if rank > 1 else {}))
    return along_axes(node, wanted, maps)


def _attention(node: Node, wanted: Selection) -> Step:
    """By batch and by head. Neighbouring heads may share their keys."""
    query, key, value, *bias = node.args
    heads = [shape_of(x)[2] for x in (query, key, value)]
    is_plain = not any(size.symbols for size in heads) and heads[1] == heads[2]
    is_batched = all(shape_of(x)[0] == shape_of(node)[0] for x in (query, key, value))
    held = dict(without(wanted, 1, 3, *[2] * (not is_plain), *[0] * (not is_batched)))
    shared = dict(held)
    if 2 in held:
        shared[2], held[2] = moves.shared_evenly(held[2], extent(query, 2) // extent(key, 2))
    if not (piece := selecting(node, held)) or any(_rank(x) != 4 for x in bias):
        return whole(node)
    reads = [(query, piece), *((x, selecting(x, shared)) for x in (key, value))]
    for x in bias:
        axes = [(a, own) for a, own in ((0, 0), (2, 1)) if a in piece]
        reads.append((x, {own: piece[a] for a, own in axes if shape_of(x)[own].at(2) > 1}))
    return Step(piece, reads, lambda *values: call_with(node, *values))


def is_state(node: Node) -> bool:
    """Whether it is a tensor that lasts from call to call."""
    callee = node.args[0].value if node.op == "call_pure_packed" else None
    return isinstance(callee, relax.ExternFunc) and callee.global_symbol == _STATE


def _state(node: Node, wanted: Selection) -> Step:
    _, initial, number = node.args
    return Step(wanted, [(initial, wanted)], lambda piece: writes.state(piece, number.value))


_RULES: dict[str, Rule] = {
    **moves.RULES,
    **dict.fromkeys(ELEMENTWISE, _mixing(lambda _: [])),
    **dict.fromkeys(_SCANS, _mixing(lambda node: _axes(node.attrs.axis, _rank(node)))),
    **dict.fromkeys(("tril", "triu"), _mixing(lambda _: [-2, -1])),
    **dict.fromkeys(("alias", "match_cast", ANNOTATION), _identity),
    **dict.fromkeys(("broadcast_to", "full", "ones", "zeros"), _shaped),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(NORMS, _norm),
    **dict.fromkeys(("quantize", "dequantize"), _scaled),
    **dict.fromkeys(("gather_elements", "scatter_elements"), _by_element),
    **dict.fromkeys(("nn.attention", "nn.attention_bias"), _attention),
    "nn.pad": _mixing(_padded_axes),
    "memory.view": _view,
    "permute_dims": _permute,
    "stack": _stack,
    "take": _take,
    "matmul": _matmul,
}


def _is_known(node: Node) -> bool:
    if node.op == "split":
        fields = node.ty.fields
        return _is_known(node.args[0]) and all(isinstance(f.shape, relax.ShapeExpr) for f in fields)
    return node.shape is not None and node.dtype is not None


def _is_recast(node: Node) -> bool:
    """A cast that forgets the shape, so that the next one can spell it anew."""
    is_between = node.op == "match_cast" and [user.op for user in node.users] == ["match_cast"]
    return is_between and not node.escapes and _is_known(node.args[0]) and node.dtype is not None


def has_rule(node: Node) -> bool:
    if _is_recast(node) or (node.op == "match_cast" and _is_recast(node.args[0])):
        return _is_recast(node) or _is_known(node)
    return is_state(node) or (node.op in _RULES and all(map(_is_known, (node, *tensors_of(node)))))


def step_for(node: Node, wanted: Selection) -> Step:
    # Only a cut reads less than all of its operand for all of its result.
    if not has_rule(node) or not (wanted or node.op in ("strided_slice", "item", ANNOTATION)):
        return whole(node)
    return (_state if is_state(node) else _RULES[node.op])(node, wanted)
