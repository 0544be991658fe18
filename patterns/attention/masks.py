"""What attention's masks come to: tensors that the kernel reads, limits on the keys, or nothing."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ...codegen.attention.spec import CAUSAL, EVERY_KEY, FLOATS, LARGE_MASK, MAX_MASKS, Band, Mask
from ...codegen.errors import Unsupported
from ...codegen.expr.sizes import ONE, ZERO, Shape, Size, product, varies
from ..graph.nodes import Node
from ..region import TensorTable, known_shape
from .access import Access, over_scores
from .bands import HIDING_FILL, banded, is_conjunction
from .feeds import Feed, Usable, feeds
from .forms import Form, MaskUse
from .steps import position

# Of a key's position with a bound: whether that is the first key, or the one behind the last.
_SIDES = {"greater_equal": 0, "less": 1}
_MOST_CONJUNCTS = 8


class ReadMask(NamedTuple):
    """It drops what any of its parts drops. `nodes` are all that the region takes in.

    Its one tensor does nothing to the rows that are `exempt`.
    """

    use: MaskUse
    nodes: tuple[Node, ...]
    accesses: tuple[Access, ...] = ()
    band: Band = EVERY_KEY
    bounds: Mapping[int, Access] = {}
    exempt: Access | None = None

    def lower(self, table: TensorTable) -> Iterator[Mask]:
        for access in self.accesses:
            feed, replaces = access.feed, self.use.replaces
            exact = replaces or not (feed.fill is None or LARGE_MASK <= abs(feed.fill) < math.inf)
            dtype = "float32" if exact else self.use.sum_dtype
            yield Mask(access.view(table), dtype, float(feed.fill or 0), feed.drops_on, replaces)


def _changes_nothing(feed: Feed) -> bool:
    value = feed.base.scalar()
    return value is not None and (value == 0 if feed.fill is None else value != feed.drops_on)


def _has_diagonals(access: Access) -> bool:
    """Whether each matrix of the scores starts at the corner of one of the tensor's own."""
    shape, strides = known_shape(access.feed.base), (access.row_stride, access.column_stride)
    if access.offset or len(shape) < 2 or strides != (shape[-1], ONE):
        return False
    if product(shape[:-2]) == ONE:
        return not varies(access.batch)
    matrix = product(shape[-2:])
    is_whole = all(mode.stride == ZERO or mode.stride.over(matrix) for mode in access.batch)
    return is_whole and (access.rows, access.columns) == shape[-2:]


def _leaves_each_row_a_key(band: Band, queries: Size, keys: Size) -> bool:
    if band.last < max(band.first, 0):
        return False
    spare = keys - queries - Size(band.first)
    return band.first == EVERY_KEY.first or all(term.factor >= 0 for term in spare.terms)


class _Reader(NamedTuple):
    """A fill of `hiding_fill` or less is as good as one of minus infinity."""

    use: MaskUse
    scores: Shape
    usable: Usable
    hiding_fill: float

    def whole(self, feed: Feed) -> ReadMask:
        for access in over_scores(feeds(feed, "mask", self.usable), self.use.shape, self.scores):
            dtypes = FLOATS if access.feed.fill is None else ("bool",)
            if access.column_stride in (ZERO, ONE) and access.feed.base.dtype in dtypes:
                reads = () if _changes_nothing(access.feed) else (access,)
                return ReadMask(self.use, access.feed.nodes, reads)
        raise Unsupported(f"no attention kernel reads the mask {feed.base.name}")

    def _band(self, access: Access) -> ReadMask | None:
        feed = access.feed
        truth = feed.fill is not None and not feed.drops_on
        found = banded(feed.base, truth, self.usable) if _has_diagonals(access) else None
        if not found or not (found.outside if feed.fill is None else feed.fill) <= self.hiding_fill:
            return None
        return ReadMask(self.use, (*feed.nodes, *found.nodes), band=found.band)

    def _bound(self, feed: Feed) -> ReadMask | None:
        node = feed.base
        if node.op not in _SIDES or feed.drops_on or node.args[1].dtype != "int32":
            return None
        keys, bound = (
            next(
                over_scores(
                    feeds(feed.through(arg), "plain", self.usable), self.use.shape, self.scores
                )
            )
            for arg in node.args
        )
        if position(keys, self.usable) != (1, 0) or bound.column_stride != ZERO:
            return None
        nodes = (keys.feed.base, *keys.feed.nodes, *bound.feed.nodes)
        return ReadMask(self.use, nodes, bounds={_SIDES[node.op]: bound})

    def _conjuncts(self, feed: Feed, depth: int) -> ReadMask | None:
        if not (depth and is_conjunction(feed.base, not feed.drops_on)):
            return None
        left, right = (self.split(self.whole(feed.through(a)), depth - 1) for a in feed.base.args)
        band, bounds = left.band & right.band, {**left.bounds, **right.bounds}
        if (band == EVERY_KEY and not bounds) or left.bounds.keys() & right.bounds.keys():
            return None
        nodes, accesses = left.nodes + right.nodes, left.accesses + right.accesses
        return ReadMask(self.use, nodes, accesses, band, bounds)

    def exempting(self, whole: ReadMask) -> ReadMask | None:
        """If it is `where(rows, open, mask)`, with one condition for all of a query's keys."""
        if not whole.accesses or (feed := whole.accesses[0].feed).base.op != "where":
            return None
        rows, neutral, mask = feed.base.args
        if not (self.usable(feed.base) and _changes_nothing(feed.through(neutral))):
            return None
        try:
            ways = feeds(feed.through(rows), "plain", self.usable)
            exempt = next(over_scores(ways, self.use.shape, self.scores))
            inner = self.whole(feed.through(mask))
        except Unsupported:
            return None
        if exempt.column_stride != ZERO or not inner.accesses:
            return None
        return inner._replace(nodes=inner.nodes + exempt.feed.nodes, exempt=exempt)

    def split(self, whole: ReadMask, depth: int = _MOST_CONJUNCTS) -> ReadMask:
        """With limits in place of as much of the tensor as they can stand for."""
        if not whole.accesses:
            return whole
        feed = whole.accesses[0].feed
        if found := self._band(whole.accesses[0]):
            return found
        if feed.fill is None or feed.fill > self.hiding_fill or not self.usable(feed.base):
            return whole
        try:
            return self._bound(feed) or self._conjuncts(feed, depth) or whole
        except Unsupported:
            return whole


def _fits(read: ReadMask, form: Form, earlier: list[ReadMask]) -> bool:
    """Whether the kernel can apply its limits beside those that it has already."""
    if any(read.bounds.keys() & other.bounds.keys() for other in earlier):
        return False
    # The operator's own diagonal may lie elsewhere, but never before a mask's.
    if form.causal == "BottomRight" and read.band != EVERY_KEY:
        return read.band == CAUSAL and form.band == EVERY_KEY
    others = sum(len(other.accesses) for other in earlier) + len(form.masks) - len(earlier) - 1
    return len(read.accesses) <= max(MAX_MASKS - others, 1)


def read_masks(form: Form, scores: Shape, steps_may_hide: bool, usable: Usable) -> list[ReadMask]:
    """`scores` is the shape (heads, queries, keys)."""
    found: list[ReadMask] = []
    for number, use in enumerate(form.masks):
        strict = _Reader(use, scores, usable, -math.inf)
        whole = strict.whole(use.feed)
        ways = [strict.split(whole)]
        if not any(read.exempt for read in found) and (exempting := strict.exempting(whole)):
            ways.insert(0, exempting)
        # A finite fill hides a key only beside a sink, or another key that no mask touches.
        if form.late_scale == 1 and (form.sink or not (steps_may_hide or len(form.masks) > 1)):
            loose = strict._replace(hiding_fill=HIDING_FILL).split(whole)
            band = loose.band & form.band & (EVERY_KEY if form.causal == "none" else CAUSAL)
            is_band = not (loose.accesses or loose.bounds)
            if form.sink or (is_band and _leaves_each_row_a_key(band, *scores[1:])):
                ways.insert(0, loose)
        # The kernel applies its limits last, but such a mask brings hidden keys back.
        if any(m.replaces and m.feed.fill != -math.inf for m in form.masks[number + 1 :]):
            ways = []
        found.append(next((way for way in ways if _fits(way, form, found)), whole))
    return found
