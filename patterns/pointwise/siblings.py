"""Joins regions that read the same producer into one launch, such as rotary queries and keys."""

from collections.abc import Callable
from contextlib import suppress

from ...codegen.errors import Unsupported
from ...codegen.expr.sizes import product
from ..graph.nodes import Graph, Node
from ..placement import place_of
from ..region import Region, in_order
from .lowering import RULES, lowered_once
from .writes import WRITE

_MOST_PROGRAMS, _MOST_TENSORS = 12, 200
_REACH = 64  # in bindings
_FEW = 128


def _sources(region: Region) -> set[object]:
    return {node.owner or node for node in region.inputs() if node.index >= 0}


def _is_a_counter(region: Region) -> bool:
    """A step on a few numbers that the caller gave is not worth a launch."""
    sizes = (product(node.shape or ()) for node in region.outputs)
    return not _sources(region) and all(not n.symbols and n.factor <= _FEW for n in sizes)


def _is_settled(node: Node) -> bool:
    """Whether no region could still grow through it."""
    return node.owner is None and all(
        user.owner or user.copied or (user.op not in RULES and user.op != WRITE)
        for user in node.users
    )


def _joined(region: Region, other: Region, graph: Graph) -> Region:
    pairs = ((region, other), (other, region))
    if any(not {*a.core}.isdisjoint([*b.nodes, *b.inputs()]) for a, b in pairs):
        raise Unsupported("one reads the other")
    core, outputs = in_order(region.core + other.core), in_order(region.outputs + other.outputs)
    both = Region(region.name, core, outputs, in_order(region.copies + other.copies))
    if len(both.inputs()) + len(both.outputs) > _MOST_TENSORS:
        raise Unsupported("they have too many tensors")
    both.place = place_of(both, graph)
    return both


def with_siblings(region: Region, graph: Graph, alone: Callable[[Node], Region | None]) -> Region:
    """`alone` gives the region that would end in a binding."""
    sources, root, whole, count = _sources(region), region.outputs[-1], region, 1
    # A sibling lies behind what both read, unless it is a counter.
    first = max(
        root.index - _REACH,
        min((n.index for n in region.inputs() if n.index >= 0), default=-1),
    )
    for node in reversed(graph.nodes[first + 1 : root.index]):
        if count < _MOST_PROGRAMS and _is_settled(node) and node not in whole.core:
            with suppress(Unsupported):
                if (other := alone(node)) and (sources & _sources(other) or _is_a_counter(other)):
                    whole, count = _joined(whole, other, graph), count + 1
    with suppress(Unsupported):
        return lowered_once(whole, graph)
    return region
