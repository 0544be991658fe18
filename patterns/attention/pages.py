"""Recognises a K or a V that is gathered from a pool of pages, which the kernel reads in place."""

from dataclasses import replace
from typing import NamedTuple

from ...codegen.attention.spec import PAGE_STEP, PART_DEPTH, Pages, View
from ...codegen.errors import Unsupported
from ...codegen.expr.dtypes import DTYPES
from ...codegen.expr.sizes import ONE, ZERO, Layout, Mode, Modes, Size, coalesce, product, symbol
from ...codegen.gemm.spec import MAX_MODES
from ..graph.nodes import Node
from ..graph.views import Window
from ..region import TensorTable, known_shape
from .access import Access
from .feeds import Feed, Role, Usable, feeds
from .forms import Port
from .positions import INTEGERS

# No graph has this symbol. As a factor of a stride, it marks a step through the table.
_IN_TABLE = symbol(1 << 30)


class Paged(NamedTuple):
    """`pool` is the access to the first page."""

    pool: Access
    table: Access
    size: int
    page_count: Size
    stride: Size

    def lower(self, table: TensorTable) -> Pages:
        at = self.table
        view = View(table.enter(at.feed.base), at.offset, at.batch, ZERO, at.column_stride)
        return Pages(view, self.size, self.page_count, self.stride)


def _gathered(node: Node) -> tuple[Node, int] | None:
    """The table, and the pool's axis that it indexes."""
    if node.op == "take" and node.attrs.axis is not None and str(node.attrs.mode) == "fast":
        table, axis = node.args[1], int(node.attrs.axis)
    elif node.op == "index_tensor" and node.args[1].op == "tuple" and len(node.args[1].args) == 1:
        table, axis = node.args[1].args[0], 0
    else:
        return None
    is_table = table.dtype in INTEGERS and table.shape
    return (table, axis % len(known_shape(node.args[0]))) if is_table else None


def _under(node: Node, usable: Usable) -> tuple[Feed, Window]:
    """The tensor that `node` is a view of."""
    for feed in feeds(Feed((node,)), "plain", usable)[:-1]:
        try:
            if feed.base.dtype == node.dtype:
                return feed, feed.window()
        except Unsupported:
            continue
    return Feed((node,)), Feed((node,)).window()


def _apart(modes: Modes) -> tuple[Modes, Modes]:
    """Where the modes lead in the pool, and where in the table."""
    steps = [(mode, mode.stride.over(_IN_TABLE)) for mode in modes]
    return (
        coalesce(mode if step is None else Mode(mode.extent, ZERO) for mode, step in steps),
        coalesce(Mode(mode.extent, step or ZERO) for mode, step in steps),
    )


def is_aligned(access: Access, *strides: Size) -> bool:
    """Whether the kernel for few queries can read these rows."""
    steps = (*access.offset, *(m.stride for m in access.batch), access.row_stride, access.columns)
    element = DTYPES[str(access.feed.base.dtype)].bytes
    whole = all(step.factor * element % 16 == 0 for step in (*steps, *strides))
    return whole and access.column_stride == ONE and access.columns.factor <= PART_DEPTH


def _through(port: Port, way: Feed, indices: Node, axis: int, usable: Usable) -> Paged | None:
    (pool, pool_at), (table, table_at) = (_under(n, usable) for n in (way.base.args[0], indices))
    axes = pool_at.layout.axes()
    if len(axes[axis]) > 1:
        return None
    stride = axes[axis][0].stride if axes[axis] else ZERO
    axes[axis] = tuple(Mode(m.extent, m.stride * _IN_TABLE) for m in table_at.layout.modes)
    gathered = Layout(known_shape(way.base), coalesce(mode for modes in axes for mode in modes))
    window = way.window(Window(pool_at.offset, gathered))
    layout = port.arrange(window.layout)
    *outer, keys, depth = layout.shape
    batch, rows, columns = layout.reshape((product(outer), keys, depth)).axes()
    (heads, tables), (in_pool, in_table) = _apart(batch), _apart(rows)
    # The table may only be read whole, since all of its indices are to be checked.
    read = product(mode.extent for mode in (*tables, *in_table) if mode.stride != ZERO)
    if read != product(known_shape(indices)) or any(at.over(_IN_TABLE) for at in window.offset):
        return None
    if not rows or in_pool[-1] != rows[-1] or any(mode.stride != ZERO for mode in in_pool[:-1]):
        return None
    size = rows[-1].extent
    if size.symbols or size.factor % PAGE_STEP or len(rows) > 2 or columns != (Mode(depth, ONE),):
        return None
    nodes = (*way.nodes, way.base, *pool.nodes, *table.nodes)
    feed = replace(way, chain=(pool.base,), nodes=nodes)
    access = Access(feed, window.offset, heads, keys, depth, rows[-1].stride, ONE)
    if not is_aligned(access, stride) or max(len(heads), len(tables)) > MAX_MODES:
        return None
    entries = Access(table, table_at.offset, tables, ONE, ONE, ZERO, in_table[0].stride)
    return Paged(access, entries, size.factor, pool_at.layout.shape[axis], stride)


def paged(port: Port, role: Role, usable: Usable) -> Paged | None:
    for way in reversed(feeds(Feed((port.node,)), role, usable)):
        try:
            if usable(way.base) and (found := _gathered(way.base)):
                return _through(port, way, *found, usable)
        except Unsupported:
            break
    return None
