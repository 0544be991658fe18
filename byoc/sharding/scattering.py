"""Has each rank add the residual and take the norm for its own rows only.

The sum ahead of them becomes a reduce-scatter, and an all-gather follows. The choice reads nothing
but shapes and the number of ranks, so all ranks make the same.
"""

import itertools

import numpy as np

from ..patterns.graph.nodes import Node
from ..patterns.graph.views import RESHAPES
from ..patterns.graph.walks import upstream
from . import rules
from .bodies import Body
from .plans import Pieces, Plan, follows
from .selections import bytes_of, shape_of
from .steps import tensors_of

# Round figures for an H100, in microseconds and bytes. docs/sharding.md has the model.
_LAUNCH, _MEMORY_RATE = 5, 3e6
_PASSES = 4  # an add and a norm read two tensors and write two
_ROW_WISE = rules.ELEMENTWISE | rules.REDUCTIONS | rules.NORMS | RESHAPES
_ROOTS = rules.NORMS | {"rsqrt", "sqrt"}


def own_rows(node: Node, count: int) -> Pieces | None:
    """Equal runs of the rows, if each is a piece."""
    if any(size.symbols for size in shape_of(node)):
        return None
    cuts: list[list[tuple[int, np.ndarray]]] = []
    for axis, size in enumerate(size.factor for size in shape_of(node)[:-1]):
        parts = min(size, count)
        if size % parts or count % parts:
            return None
        cuts += [[(axis, run) for run in np.split(np.arange(size), parts)]] * (parts > 1)
        count //= parts
    return [dict(runs) for runs in itertools.product(*cuts)] if count == 1 else None


def _zone(body: Body, plan: Plan, sums: dict[Node, Pieces]) -> dict[Node, Pieces]:
    """All that follows from the scattered sums row by row."""
    zone = dict(sums)
    for node in body.nodes:
        is_free = node not in plan.inside and node not in plan.unsummed and node.op in _ROW_WISE
        if is_free and any(source in zone for source in tensors_of(node)):
            pieces = own_rows(node, plan.count)
            if pieces and follows(node, pieces, zone):
                zone[node] = pieces
    # A view or a cast at the end is made after the gather, which then serves all of its kind.
    for node in reversed(body.nodes):
        is_last = node in zone and node not in sums and not any(u in zone for u in node.users)
        if is_last and (node.op in RESHAPES or bytes_of(node) > bytes_of(node.args[0])):
            del zone[node]
    return zone


def _gain(sums: list[Node], gathers: list[Node], norms: int, count: int) -> float:
    """Both halves of an all-reduce move what the reduce-scatter and the all-gather do."""
    size = min(map(bytes_of, sums))
    saved = min(norms, len(sums)) * _PASSES * size * (1 - 1 / count) / _MEMORY_RATE
    extra_bytes = sum(map(bytes_of, gathers)) - sum(map(bytes_of, sums))
    rate = 300e3 if count <= 8 else 150e3
    hops = (len(gathers) - len(sums)) * (count - 1)
    return saved - len(gathers) * _LAUNCH - hops - extra_bytes * (1 - 1 / count) / rate


def scatter_norms(body: Body, plan: Plan, wish: bool | None) -> None:
    """With a `wish` of None, where it pays."""
    sums = {}
    for node in (node for node in plan.sums if wish is not False):
        if pieces := own_rows(node, plan.count):
            sums[node] = pieces
        else:
            is_open = any(size.symbols for size in shape_of(node))
            why = "are an open size" if is_open else "do not go evenly into the ranks"
            plan.notes[node] = f"not scattered: its rows {why}"
    zone = _zone(body, plan, sums)
    # The residual stream ties the layers together, so one choice is made for each such stretch.
    left = set(zone)
    for first in (node for node in body.nodes if node in left):
        part = upstream([first], lambda n: (x for x in (*n.args, *n.users) if x in zone))
        left -= part
        exits = [n for n in part if n.escapes or not part.issuperset(body.users(n))]
        starts, norms = [n for n in part if n in sums], sum(n.op in _ROOTS for n in part)
        if not norms:
            plan.notes |= dict.fromkeys(starts, "not scattered: no norm follows")
        elif wish or _gain(starts, exits, norms, plan.count) > 0:
            plan.inside |= part.difference(starts)
            plan.pieces |= {node: zone[node] for node in part}
            plan.notes |= dict.fromkeys(starts, "each rank goes on with its own rows")
            for node in exits:
                plan.gather(node, zone[node], "each rank has computed its own rows")
        else:
            plan.notes |= dict.fromkeys(starts, "not scattered: it would not pay")
