"""Makes one `index_put` of an assignment through slices, such as `cache[layer, :, at:end] = new`.

A functional graph spells that as a new value for each view, put back into the tensor around it.
"""

from typing import Any, NamedTuple

import torch
from torch import fx
from torch._guards import detect_fake_mode
from torch.fx.experimental.symbolic_shapes import statically_known_true

from .importer import example, traced_call
from .sizes import expression

aten = torch.ops.aten
_VIEW_OF = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}


class _Window(NamedTuple):
    view: Any
    axis: int
    bounds: tuple[Any, ...]


def _window(view: Any, tensor: Any, axis: int = 0, *bounds: Any) -> _Window:
    if view is aten.slice.Tensor:
        bounds = (*bounds, *(None, None, 1)[len(bounds) :])
    return _Window(view, axis % example(tensor).ndim, bounds)


def _is_view_through(node: Any, tensor: Any, window: _Window) -> bool:
    def known(bounds: tuple[Any, ...]) -> list[Any]:
        return [expression(example(n)) if isinstance(n, fx.Node) else n for n in bounds]

    if node.target is not window.view or node.kwargs or not _is_same(node.args[0], tensor):
        return False
    own = _window(node.target, *node.args)
    return own.axis == window.axis and known(own.bounds) == known(window.bounds)


def _is_same(a: Any, b: Any) -> bool:
    """The graph takes each view anew."""
    if a is b or b.target not in _VIEW_OF.values() or b.kwargs:
        return a is b
    return _is_view_through(a, b.args[0], _window(b.target, *b.args))


class _Assignment:
    def __init__(self, node: Any) -> None:
        self._node, self._mode = node, detect_fake_mode([example(node)])
        self._tensor = node.args[0]
        # The axes of the tensor that the innermost view still has, and the rows of those it cuts.
        self._axes, self._rows = list(range(example(node).ndim)), dict[int, Any]()

    def _call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        with self._node.graph.inserting_before(self._node), self._mode:
            return traced_call(self._node.graph, function, *args, **kwargs)

    def _rows_of(self, axis: int) -> Any:
        if axis not in self._rows:
            size = example(self._tensor).shape[axis]
            if not isinstance(size, int):
                size = self._call(aten.sym_size.int, self._tensor, axis)
            device = example(self._tensor).device
            self._rows[axis] = self._call(aten.arange.default, size, device=device)
        return self._rows[axis]

    def _enter(self, window: _Window, part: Any) -> None:
        axis = self._axes[window.axis]
        if window.view is aten.select.int:
            del self._axes[window.axis]
        elif statically_known_true(part.shape[window.axis] == example(self._tensor).shape[axis]):
            return
        self._rows[axis] = self._call(window.view, self._rows_of(axis), 0, *window.bounds)

    def _indices(self, given: list[Any]) -> list[Any]:
        """For the whole tensor, from those for the innermost view."""
        chosen = {self._axes[at]: index for at, index in enumerate(given) if index is not None}
        last = max([0, *self._rows, *chosen])
        counted = [axis for axis in self._axes if axis <= last and axis not in chosen]
        places = [at for at, index in enumerate(given) if index is not None]
        # As in NumPy, indices that are no neighbours give the first axes of the values.
        ahead = places[0] if places and places[-1] - places[0] < len(places) else 0
        rank = max((example(index).ndim for index in chosen.values()), default=0)
        behind = dict.fromkeys(chosen, len(counted) - ahead)
        for at, axis in enumerate(counted):
            behind[axis] = len(counted) - 1 - at + rank * (at < ahead)
        indices = []
        for axis in range(last + 1):
            index = chosen.get(axis)
            if index is None:
                index = self._rows_of(axis)
            elif axis in self._rows:
                index = self._call(aten.index.Tensor, self._rows[axis], [index])
            for _ in range(behind.get(axis, 0)):
                index = self._call(aten.unsqueeze.default, index, -1)
            indices.append(index)
        return indices

    def joined(self) -> Any:
        node, given = self._node, list[Any]()
        while node.target in _VIEW_OF and not node.kwargs:
            tensor, part, *where = node.args
            window = _window(_VIEW_OF[node.target], tensor, *where)
            self._enter(window, example(part))
            node = part
            goes_on = part.target in (*_VIEW_OF, aten.index_put.default, aten.index_copy.default)
            if not (goes_on and _is_view_through(part.args[0], tensor, window)):
                break
        else:
            given, node = self._assigned(node)
        return self._call(aten.index_put.default, self._tensor, self._indices(given), node)

    def _assigned(self, node: Any) -> tuple[list[Any], Any]:
        """The indices and the values of an assignment to the innermost view."""
        if node.target is aten.index_copy.default and example(node.args[2]).ndim:
            _, axis, index, values = node.args
            # Unlike `index_put`, it takes no index from the end.
            is_negative = self._call(aten.lt.Scalar, index, 0)
            index = self._call(aten.masked_fill.Scalar, index, is_negative, 1 << 62)
            return [*[None] * (axis % example(node).ndim), index], values
        if node.target is aten.index_put.default and not any([*node.args[3:], *node.kwargs]):
            kinds = {example(index).dtype for index in node.args[1] if index is not None}
            if kinds.isdisjoint([torch.bool, torch.uint8]):
                return list(node.args[1]), node.args[2]
        return [], node


def _erase_unused(node: Any) -> None:
    pending = [node]
    while pending:
        node = pending.pop()
        if node.op == "call_function" and not (node.users or node._erased or node.is_impure()):
            pending += node.all_input_nodes
            node.graph.erase_node(node)


def _joined(node: Any) -> Any:
    whole = _Assignment(node).joined()
    node.replace_all_uses_with(whole)
    _erase_unused(node)
    return whole


def with_one_assignment(value: Any) -> Any:
    """The node that takes the place of `value`, which may be the last of several assignments."""
    chain = [value]
    while chain[-1].target in (*_VIEW_OF, aten.index_put.default, aten.index_copy.default):
        chain.append(chain[-1].args[0])
    for node in reversed(chain[:-1]):
        if node.target in _VIEW_OF and not node.kwargs:
            made = _joined(node)
            value = made if node is value else value
    return value
