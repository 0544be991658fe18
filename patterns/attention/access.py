"""How a kernel reaches one of attention's tensors."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ...codegen.attention.spec import View
from ...codegen.errors import Unsupported
from ...codegen.expr.sizes import ONE, ZERO, Layout, Modes, Shape, Size, product
from ..graph.views import Window, layout_within
from ..region import TensorTable
from .feeds import Feed, Role, Usable, feeds
from .forms import Port, is_float_cast, keeps_order


class Access(NamedTuple):
    """A feed's tensor as a batch of matrices."""

    feed: Feed
    offset: tuple[Size, ...]
    batch: Modes
    rows: Size
    columns: Size
    row_stride: Size
    column_stride: Size

    def view(self, table: TensorTable) -> View:
        tensor = table.number(self.feed.base)
        return View(tensor, self.offset, self.batch, self.row_stride, self.column_stride)


@functools.lru_cache(maxsize=1024)  # a model's layers repeat their operands
def _matrices(layout: Layout) -> tuple[Modes, Size, Size, Size, Size] | None:
    *outer, rows, columns = layout.shape
    batch, *axes = layout.reshape((product(outer), rows, columns)).axes()
    if any(len(modes) > 1 for modes in axes):
        return None
    row_stride, column_stride = (modes[0].stride if modes else ZERO for modes in axes)
    return batch, rows, columns, row_stride, column_stride


def accesses(
    ways: Iterable[Feed],
    arrange: Callable[[Layout], Layout],
    window_of: Callable[[Feed], Window] = Feed.window,
) -> Iterator[Access]:
    """Those of the ways that give a batch of matrices; at least one."""
    failure: Unsupported | None = Unsupported("no strides read one of attention's operands")
    for feed in ways:
        try:
            window = window_of(feed)
        except Unsupported:
            continue
        try:
            matrices = _matrices(arrange(window.layout))
        except Unsupported as reason:
            failure = failure and reason
            continue
        if matrices:
            failure = None
            yield Access(feed, window.offset, *matrices)
    if failure:
        raise failure


def over_scores(ways: Iterable[Feed], shape: Shape, scores: Shape) -> Iterator[Access]:
    """Of a tensor that meets the scores where they have `shape`. `scores` ends in their matrix."""
    return accesses(ways, lambda layout: layout.broadcast(shape).reshape(scores))


def operand_accesses(port: Port, role: Role, usable: Usable) -> list[Access]:
    """The best first, for each dtype. Contiguous rows are worth leaving a view to TVM."""
    found: list[Access] = []
    settled: set[str | None] = set()
    ways = (way for way in feeds(Feed((port.node,)), role, usable) if way.base.dtype not in settled)
    for access in accesses(ways, port.arrange):
        if access.row_stride != ZERO or access.rows == ONE:
            found.append(access)
            if access.column_stride == ONE:
                settled.add(access.feed.base.dtype)
    return sorted(found, key=lambda access: access.column_stride != ONE)


def output_access(port: Port, usable: Usable) -> Access:
    """As far through the views and the one cast behind the result as strides can write."""
    chain = [port.node]
    while len(chain[0].users) == 1 and not chain[0].escapes and usable(user := chain[0].users[0]):
        casts = is_float_cast(user) and chain[0].dtype in (port.node.dtype, user.dtype)
        if user.shape is None or not (casts or user.op == "permute_dims" or keeps_order(user)):
            break
        chain.insert(0, user)

    ways = (Feed((end,), tuple(chain[at:])) for at, end in enumerate(chain) if end.op != "alias")
    return next(accesses(ways, port.arrange, lambda way: Window((), layout_within(way.nodes))))
