"""Recognises attention by its structure: TVM's operators, and a softmax between two matmuls."""

import math
from typing import NamedTuple, cast

from ...codegen.attention.spec import FLOATS, Band, Causal
from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.sizes import ONE, Layout, product
from ..graph.nodes import Node
from ..graph.views import RESHAPES, VIEWS
from ..region import known_shape
from .feeds import Feed, Usable, has_static_arguments, scaling, uniform
from .forms import LONGEST_PATH, Form, Leeway, MaskUse, Port, Steps, is_float_cast, keeps_order
from .guards import add_guard
from .scores import add_path, narrow, path_from_product
from .steps import is_computed

ANCHORS = ("nn.attention", "nn.attention_bias", "nn.attention_var_len", "nn.softmax")


def _under_mask(bias: Node, usable: Usable) -> tuple[Node, Feed | None]:
    """Of `where(keep, tensor, -inf)`, the tensor and the mask, which a kernel takes one by one."""
    if bias.op != "where" or not usable(bias):
        return bias, None
    keep, tensor, other = bias.args
    if uniform(tensor, usable) or not (fill := uniform(other, usable)) or fill.value != -math.inf:
        return bias, None
    return tensor, Feed((keep,), (bias, *fill.nodes), fill=fill.value)


def _operator_form(node: Node, leeway: Leeway, usable: Usable) -> Form:
    attrs, (q, k, v, *others) = node.attrs, node.args
    if attrs.window_size is not None and attrs.causal_mask is None:
        raise Unsupported("TVM defines a window only with a causal mask", Cause.WINDOW)
    causal = "none" if attrs.causal_mask is None else str(attrs.causal_mask)
    if causal not in ("none", "TopLeft", "BottomRight"):
        raise Unsupported(f"the causal mask {causal!r} is neither TopLeft nor BottomRight")
    batch, queries, heads, depth = known_shape(q)

    def by_head(layout: Layout) -> Layout:
        sequences, rows, own_heads, columns = layout.shape
        if (group := heads.over(own_heads)) is None:
            raise Unsupported(
                "the heads of Q cannot be shown to be a multiple of those of K and V",
                Cause.SYMBOLIC_SIZE,
            )
        single = layout.permute((0, 2, 1, 3)).reshape((sequences, own_heads, ONE, rows, columns))
        return single.broadcast((batch, own_heads, group, rows, columns))

    ports = [Port(tensor, by_head) for tensor in (q, k, v, node)]
    form = Form(node, [node], ports[0], ports[1], ports[2], ports[3])
    form.causal = cast(Causal, causal)
    form.scale = depth.factor**-0.5 if attrs.scale is None else attrs.scale.value
    if attrs.window_size is not None:
        form.band &= Band(first=1 - max(int(attrs.window_size), 0))
    if node.op == "nn.attention_var_len":
        # A sequence without keys gives zeros, as it does alone.
        form.starts, form.guard = (others[0], others[1]), "all_masked"
    elif others:
        # As in TVM's own lowering, an fp32 scale makes the scores fp32.
        wide = attrs.scale is not None and str(attrs.scale.ty) != q.dtype
        scores = (batch, heads, queries, known_shape(k)[1])
        addend, hiding = _under_mask(others[0], usable)
        bias = MaskUse(node, Feed((addend,)), scores, "float32" if wide else str(q.dtype))
        if leeway.computes and is_computed(addend, scores, scores, usable):
            form.steps, form.scale = Steps(form.scale, node, bias=bias), 1.0
        else:
            form.masks = [bias]
        if hiding:
            form.masks.append(bias._replace(feed=hiding, replaces=True))
    return form


def _path_to_product(node: Node, steps_left: int = LONGEST_PATH) -> list[Node] | None:
    """The operators that lead from the weights in `node` to a matmul, with both."""
    for user in node.users if steps_left else ():
        if user.op == "matmul" and user.args[0] is node:
            return [node, user]
        passes = user.op in (*RESHAPES, "broadcast_to", "strided_slice") or is_float_cast(user)
        passes = passes or (user.op == "permute_dims" and keeps_order(user))
        guards = user.op == "where" and node in user.args[1:]
        if (passes or guards) and (rest := _path_to_product(user, steps_left - 1)):
            return [node, *rest]
    return None


def _matmul_port(matmul: Node, position: int, transposed: bool = False) -> Port:
    def arrange(layout: Layout) -> Layout:
        layout = layout.broadcast(known_shape(matmul)[:-2] + layout.shape[-2:])
        rank = len(layout.shape)
        return layout.permute([*range(rank - 2), rank - 1, rank - 2]) if transposed else layout

    return Port(matmul.args[position], arrange)


def _dtypes_under(operand: Node, usable: Usable) -> set[str | None]:
    """Its own, and those that it had before the views, casts and scales in front of it."""
    dtypes = {operand.dtype}
    for _ in range(LONGEST_PATH):
        if operand.op in VIEWS or is_float_cast(operand):
            operand = operand.args[0]
        elif found := scaling(operand, usable):
            operand = found[0]
        dtypes.add(operand.dtype)
    return dtypes


def _check_casts(path: list[Node], operand: Node, usable: Usable) -> None:
    """The kernels round no further than to their operands' own type."""
    for node in path:
        narrows = is_float_cast(node) and node.dtype not in ("float32", node.args[0].dtype)
        if narrows and node.dtype not in _dtypes_under(operand, usable):
            raise Unsupported(f"{node.name} rounds to {node.dtype}, which {operand.name} is not in")


def _is_last_axis(axis: int, tensor: Node) -> bool:
    return int(axis) in (-1, len(known_shape(tensor)) - 1)


def _under_shift(node: Node, usable: Usable) -> Node | None:
    """`x`, if the node is `x` less each row's largest element. That changes no softmax."""
    if node.op != "subtract" or not all(map(usable, (node, peak := node.args[1]))):
        return None
    if peak.op != "max" or peak.args[0] is not node.args[0] or not peak.attrs.keepdims:
        return None
    axes = list(peak.attrs.axis or ())
    return node.args[0] if len(axes) == 1 and _is_last_axis(axes[0], node) else None


class _Approach(NamedTuple):
    """The `nodes` between the masked scores and the softmax. The scores start at `column`."""

    scores: Node
    nodes: tuple[Node, ...] = ()
    sink: Node | None = None
    column: int = 0


def _approach(logits: Node, usable: Usable, steps_left: int = LONGEST_PATH) -> _Approach:
    if not (steps_left and usable(logits)):
        return _Approach(logits)
    if logits.op == "concat" and _is_last_axis(logits.attrs.axis or 0, logits):
        parts = logits.args[0]
        bound = (parts,) if parts.var is not None else ()
        if parts.op == "tuple" and len(parts.args) == 2 and all(map(usable, bound)):
            for column in (0, 1):
                if known_shape(sink := parts.args[1 - column])[-1] == ONE:
                    return _Approach(parts.args[column], (*bound, logits), sink, column)
    elif source := _under_shift(logits, usable):
        inner = _approach(source, usable, steps_left - 1)
        return inner._replace(nodes=(*inner.nodes, logits.args[1], logits))
    elif (
        is_float_cast(logits) and (inner := _approach(logits.args[0], usable, steps_left - 1)).nodes
    ):
        return inner._replace(nodes=(*inner.nodes, logits))
    return _Approach(logits)


def _check_slices(after: list[Node], approach: _Approach) -> None:
    """The weights lose the sink's column, and nothing else."""
    slices = [node for node in after if node.op == "strided_slice"]
    if not slices and approach.sink is None:
        return
    if len(slices) == 1 and approach.sink is not None:
        (cut,) = slices
        axes, starts, _, *steps = ([x.scalar() for x in arg.args] for arg in cut.args[1:])
        shape = known_shape(approach.scores)
        is_plain = starts == [approach.column] and steps in ([], [[1]]) and cut.shape == shape
        if is_plain and axes in ([-1], [len(shape) - 1]) and cut.args[0].shape == after[0].shape:
            return
    raise Unsupported("the weights are not just those of the keys", Cause.SCORE_STEP)


def _spelled_out_form(softmax: Node, leeway: Leeway, usable: Usable) -> Form | None:
    after = _path_to_product(softmax)
    if after is None:
        return None
    approach = _approach(softmax.args[0], usable)
    before = path_from_product(approach.scores, usable)
    first, second = before[0], after[-1]
    if any(len(known_shape(arg)) < 2 for arg in (*first.args, *second.args)):
        raise Unsupported("attention needs matrices, not vectors")
    scores, rows, weights = map(known_shape, (first, approach.scores, second.args[0]))
    if not _is_last_axis(softmax.attrs.axis, softmax) or rows[-1] != scores[-1]:
        raise Unsupported(f"{softmax.name} does not run over the keys", Cause.NO_ATTENTION)
    _check_slices(after, approach)
    if weights[-2:] != scores[-2:] or product(known_shape(second)[:-2]) != product(scores[:-2]):
        raise Unsupported(f"{second.name} does not multiply each head's weights by its values")
    if any(node.dtype not in FLOATS for node in (first, approach.scores, *after)):
        raise Unsupported(f"attention computes in {', '.join(FLOATS)} only", Cause.DTYPE)
    _check_casts([*before, *approach.nodes], first.args[0], usable)
    _check_casts(after, second.args[1], usable)

    q, k, v = _matmul_port(first, 0), _matmul_port(first, 1, True), _matmul_port(second, 1)
    out = Port(second, lambda layout: layout)
    form = Form(first, [first, *approach.nodes, *after], q, k, v, out, sink=approach.sink)
    add_path(form, before, leeway, usable)
    for node in filter(is_float_cast, approach.nodes):
        narrow(form, str(node.dtype))
    for count, node in enumerate(after):
        if not usable(node) or not has_static_arguments(node):
            raise Unsupported(
                f"the weights pass through {node.name}, which attention cannot take in",
                Cause.SCORE_STEP,
            )
        if node.op == "where":
            add_guard(form, node, approach.scores, after[:count], usable)
    return form


def form_at(anchor: Node, leeway: Leeway, usable: Usable) -> Form | None:
    """The attention at an operator or a softmax; None for a softmax that weighs no values."""
    build = _spelled_out_form if anchor.op == "nn.softmax" else _operator_form
    return build(anchor, leeway, usable)
