"""Lets the collectives of sequence parallelism meet their matmuls.

A collective's pieces lie rank by rank, while a (batch, sequence, width) tensor lies line by line.
So PyTorch reorders the rows behind an all-gather and ahead of a reduce-scatter. A matmul treats
each row alike, so the reordering can move to its other side, and around an MLP the two cancel.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..dependencies import SIZE_READERS
from ..importer import example, traced_call
from ..layouts import is_dense, memory_order
from ..support import strides_are_seen
from . import operators

aten = torch.ops.aten
# Which argument has the rows.
_PRODUCTS = {
    aten.mm.default: 0,
    aten.linear.default: 0,
    aten.matmul.default: 0,
    aten.addmm.default: 1,
}
_RESHAPES = (aten.view.default, aten._unsafe_view.default)
_SPLITS = (aten.split.Tensor, aten.split_with_sizes.default)


def _same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(statically_known_true(a == b) for a, b in pairs)


def _is_rows(node: Any) -> bool:
    value = example(node)
    if not torch.is_tensor(value) or value.ndim < 2 or not isinstance(value.shape[-1], int):
        return False
    return is_dense(value) and memory_order(value) is None and not _same([value.numel()], [0])


def _is_shared_by_rows(node: Any) -> bool:
    value = example(node)
    return not torch.is_tensor(value) or _same([math.prod(value.shape[:-1])], [1])


def _row_operands(node: Any) -> list[Any]:
    """If each of its rows follows from that row of some operands alone, those."""
    if node.op != "call_function" or not _is_rows(node) or not node.args:
        return []
    shape, target, sources = example(node).shape, node.target, node.all_input_nodes
    if target in _PRODUCTS:
        at = _PRODUCTS[target]
        rows, weight, *others = node.args[at:] + node.args[:at]
        biases = [term for term in (*others, *node.kwargs.values()) if isinstance(term, fx.Node)]
        is_plain = example(weight).ndim == 2 and rows is not weight
        found = [rows] if is_plain and all(map(_is_shared_by_rows, biases)) else []
    elif target in _RESHAPES:
        found = [node.args[0]] if _same(example(node.args[0]).shape[-1:], shape[-1:]) else []
    elif target is aten.slice.Tensor:
        found = [node.args[0]] if _same(example(node.args[0]).shape, shape) else []
    elif target in (aten._to_copy.default, aten.clone.default) or _is_pointwise(target):
        found = [source for source in sources if not _is_shared_by_rows(source)]
        found *= all(_same(example(source).shape, shape) for source in found)
    else:
        return []
    return found if all(map(_is_rows, found)) else []


def _is_pointwise(target: Any) -> bool:
    tags = getattr(target, "tags", ())
    is_pure = torch.Tag.pointwise in tags and not target._schema.is_mutable
    return is_pure and torch.Tag.nondeterministic_seeded not in tags


def _regrouped(cat: Any, split_axis: int, cat_axis: int) -> Any:
    """The split of a 3-D tensor into equal parts, if `cat` joins just those, in order."""
    if cat.target is not aten.cat.default or not _is_rows(cat) or example(cat).ndim != 3:
        return None
    parts, axis = cat.args[0], [*cat.args, 0][1]
    if cat.kwargs or axis % 3 != cat_axis or any(p.target is not operator.getitem for p in parts):
        return None
    split = parts[0].args[0]
    if split.target not in _SPLITS or split.kwargs or [*split.args, 0][2] % 3 != split_axis:
        return None
    is_whole = [part.args for part in parts] == [(split, n) for n in range(len(example(split)))]
    is_private = len(split.users) == len(parts) and all(len(part.users) == 1 for part in parts)
    is_even = all(_same(example(part).shape, example(parts[0]).shape) for part in parts)
    return split if is_whole and is_private and is_even and _is_rows(split.args[0]) else None


def _scattered_split(cat: Any) -> Any:
    users = [user.target for user in cat.users]
    return _regrouped(cat, 1, 0) if users == [operators.reduce_scatter] else None


def _call(graph: fx.Graph, target: Any, source: Any, *settings: Any, **keywords: Any) -> Any:
    with example(source).fake_mode:
        return traced_call(graph, target, source, *settings, **keywords)


def _sizes(graph: fx.Graph, node: Any) -> list[Any]:
    sizes = enumerate(example(node).shape)
    return [n if isinstance(n, int) else _call(graph, aten.sym_size.int, node, a) for a, n in sizes]


def _swapped(graph: fx.Graph, node: Any, groups: Sequence[Any]) -> Any:
    """Its rows, seen as three axes of these sizes, with the first two exchanged."""
    grouped = _call(graph, aten.view.default, node, [*groups, example(node).shape[-1]])
    turned = _call(graph, aten.transpose.int, grouped, 0, 1)
    stored = _call(graph, aten.clone.default, turned, memory_format=torch.contiguous_format)
    return _call(graph, aten.view.default, stored, _sizes(graph, node))


def _drop(graph: fx.Graph, cat: Any, split: Any, rows: Sequence[Any]) -> None:
    """What was split takes the place of `cat`, as it lies, with these sizes along its rows."""
    source, parts = split.args[0], cat.args[0]
    with graph.inserting_before(cat):
        view = _call(graph, aten.view.default, source, [*rows, example(source).shape[-1]])
    cat.replace_all_uses_with(view)
    for node in (cat, *parts, split):
        graph.erase_node(node)


def _part_size(split: Any) -> Any:
    return split.args[1] if split.target is aten.split.Tensor else split.args[1][0]


def _rows_from(start: Any) -> list[Any]:
    """The nodes whose rows follow from those of `start`, and whose memory no caller sees."""
    inside, pending = {start: None}, sorted(start.users)
    while pending:
        node = pending.pop(0)
        operands = _row_operands(node)
        others = [source for source in node.all_input_nodes if source not in operands]
        is_view = node.target in (*_RESHAPES, aten.slice.Tensor)
        fits = operands and all(source in inside for source in operands)
        if fits and inside.keys().isdisjoint(others) and not (is_view and strides_are_seen(node)):
            inside[node] = None
            pending = sorted({*pending, *node.users})
    return list(inside)


def _delay_behind_a_gather(graph: fx.Graph, cat: Any, split: Any) -> None:
    ranks, lines = len(cat.args[0]), _part_size(split)
    inside = _rows_from(cat)
    leaving = {
        node: [
            user for user in node.users if user not in inside and user.target not in SIZE_READERS
        ]
        for node in inside
    }
    gathered = [cat]
    for node in inside:
        if node.target in (*_RESHAPES, aten.slice.Tensor) and node.args[0] in gathered:
            gathered.append(node)
    readers = [user for node in gathered for user in node.users if user in inside]
    only_products = all(user in gathered or user.target in _PRODUCTS for user in readers)
    if not only_products or any(leaving[node] for node in gathered):
        return
    line_count, scattered = example(cat).shape[0], dict[Any, list[Any]]()
    for back in graph.find_nodes(op="call_function", target=aten.cat.default):
        source = (back_split := _scattered_split(back)) and back_split.args[0]
        if source and _same([len(back.args[0]), example(source).shape[0]], [ranks, line_count]):
            scattered.setdefault(source, []).append(back)
    _drop(graph, cat, split, [lines, -1])
    for node, users in leaving.items():
        for back in scattered.get(node, ()):
            users.remove(back_split := _scattered_split(back))
            _drop(graph, back, back_split, [-1, _part_size(back_split)])
        if users and not _same([line_count], [1]):
            with graph.inserting_before(min(users)):
                ordered = _swapped(graph, node, [ranks, lines, -1])
            for user in users:
                user.replace_input_with(node, ordered)


def _advance_ahead_of_a_scatter(graph: fx.Graph, cat: Any, split: Any) -> None:
    chain = [split.args[0]]
    if not _same(example(chain[0]).shape[:1], [1]):
        while len(operands := _row_operands(chain[-1])) == 1 == len(chain[-1].users):
            if chain[-1].target in _PRODUCTS:
                break
            chain.append(operands[0])
        else:
            return
        # The size of a part may be computed only behind the product.
        with graph.inserting_before(split):
            ordered = _swapped(graph, operands[0], [-1, len(cat.args[0]), _part_size(split)])
        chain[-1].replace_input_with(operands[0], ordered)
        for node in reversed(chain):
            split.prepend(node)
    _drop(graph, cat, split, [-1, _part_size(split)])


def without_reordering(graph: fx.Graph) -> None:
    for cat in graph.find_nodes(op="call_function", target=aten.cat.default):
        split = None if cat._erased else _regrouped(cat, 0, 1)
        if split and split.args[0].target is operators.all_gather:
            _delay_behind_a_gather(graph, cat, split)
    for cat in graph.find_nodes(op="call_function", target=aten.cat.default):
        if split := _scattered_split(cat):
            _advance_ahead_of_a_scatter(graph, cat, split)
