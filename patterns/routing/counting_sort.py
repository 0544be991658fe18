"""A counting sort: the `argsort` of a vector of integers that a `clip` holds to a small range.

The region also takes what follows from the order alone, and the count of each key.
"""

from collections.abc import Iterator
from typing import NamedTuple

from ...codegen.errors import Cause, Unsupported
from ...codegen.expr.dtypes import DTYPES
from ...codegen.routing.spec import MOST_KEYS, CountingSortSpec, Kind, SortResult
from ...codegen.spec import with_readable_symbols
from ..graph.nodes import Node
from ..region import Region, TensorTable, known_shape
from .counts import counts_of
from .users import INDICES, Takes, check_outputs, is_along_rows, is_reshape, region_of, sort_in

_LARGEST_KEY = 1 << 23  # so that a cast to fp32 keeps each key, and each bin
_CARRIED: tuple[Kind, int] = "carried", 0


class _Parts(NamedTuple):
    results: dict[Node, tuple[Kind, int]]
    between: list[Node]
    copies: list[Node]


def takes_range(order: Node, low: float, high: float) -> bool:
    """Whether it is an `argsort` of the right form, once its keys are known to lie in between."""
    is_vector = len(order.shape or ()) == 1 and {order.dtype, order.args[0].dtype} <= {*INDICES}
    return is_vector and -_LARGEST_KEY <= low <= high <= _LARGEST_KEY and high - low < MOST_KEYS


def stated_range(order: Node) -> tuple[int, int] | None:
    keys = order.args[0]
    low, high = (arg.scalar() for arg in keys.args[1:]) if keys.op == "clip" else (None, None)
    if isinstance(low, int) and isinstance(high, int) and takes_range(order, low, high):
        return low, high
    return None


def _kind(user: Node, order: Node) -> tuple[Kind, int] | None:
    first = user.args[0]
    if user.shape != order.shape or user.dtype not in DTYPES:
        return None
    is_look_up = user.op in ("gather_elements", "take") and is_along_rows(user)
    if is_look_up and first.shape == order.shape and first is not order:
        return ("keys", 0) if first is order.args[0] else _CARRIED
    if user.op == "floor_divide" and first is order:
        divisor = user.args[1].scalar() or 0
        return ("order", int(divisor)) if 0 < divisor < 1 << 31 else None
    is_inverse = user.op == "argsort" and not user.attrs.descending and user.dtype in INDICES
    return ("inverse", 0) if is_inverse else None


def _under_reshapes(node: Node, takes: Takes) -> list[Node]:
    chain = [node]
    while is_reshape(chain[-1]) and takes(chain[-1]):
        chain.append(chain[-1].args[0])
    return chain


def _parts(order: Node, takes: Takes) -> _Parts:
    keys, bounds = order.args[0], stated_range(order)
    if bounds is None or keys.owner not in (None, order.owner) or keys.segment != order.segment:
        why = f"it sorts no vector of integers that are clipped to at most {MOST_KEYS} values"
        raise Unsupported(why, Cause.OTHER_FORM)
    parts = _Parts({order: ("order", 1)}, [], [keys])
    for user in filter(takes, order.users):
        kind = _kind(user, order)
        *views, source = _under_reshapes(user.args[0], takes) if kind == _CARRIED else [keys]
        if kind and source.index < order.index:
            parts.results[user] = kind
            parts.copies.extend(views)
    sources = [keys, *(node for node, (kind, _) in parts.results.items() if kind == "keys")]
    found = (counts for source in sources for counts in counts_of(source, bounds[0], takes))
    if not order.attrs.descending and (counts := next(found, None)):
        parts.between.extend(counts.steps[:-1])
        parts.copies.extend(counts.bins)
        parts.results[counts.steps[-1]] = "counts", 0
        if counts.ends:
            parts.results[counts.ends] = "ends", int(counts.is_rounded)
    return parts


def regions(name: str, order: Node, takes: Takes) -> Iterator[Region]:
    """The sort alone always has a place in the graph."""
    for results, between, copies in (_parts(order, takes), _parts(order, lambda _: False)):
        yield region_of(name, {*results, *between}, copies)


def lower(region: Region, table: TensorTable) -> CountingSortSpec:
    order, inside = sort_in(region), set(region.nodes)
    results, between, copies = _parts(order, inside.__contains__)
    if inside != {*results, *between, *copies}:
        raise Unsupported("it has operators that are no part of a sort", Cause.OTHER_FORM)
    check_outputs(region, results)
    keys, stored = table.enter(order.args[0].args[0]), []
    for output in region.outputs:
        kind, detail = results[output]
        if kind == "carried":
            if (source := _under_reshapes(output.args[0], inside.__contains__)[-1]) in inside:
                raise Unsupported("a sort cannot carry what it computes", Cause.OTHER_FORM)
            detail = table.enter(source)
        stored.append(SortResult(table.enter(output), kind, detail))
    low, high = stated_range(order) or (0, 0)
    spec = CountingSortSpec(
        tuple(table.tensors),
        table.argument_count,
        count=known_shape(order)[0],
        keys=keys,
        low=low,
        high=high,
        descending=bool(order.attrs.descending),
        results=tuple(stored),
    )
    return with_readable_symbols(spec)
