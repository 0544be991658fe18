"""Cuts the work on weights into parts that share no weight.

A loader does one part after another, so it never holds all weights beside all results.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..patterns.graph.nodes import Node
from ..patterns.graph.walks import upstream


@dataclass
class Part:
    weights: list[Node] = field(default_factory=list)
    work: list[Node] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)


def parts_of(weights: Sequence[Node], work: Sequence[Node], results: Sequence[Node]) -> list[Part]:
    """Each result is in one part. What follows from constants alone is in each that needs it."""
    leaders = {weight: weight for weight in weights}

    def leader(node: Node) -> Node:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    for node in work:
        if read := [leader(leaf) for leaf in node.leaves() if leaf in leaders]:
            leaders.update(dict.fromkeys([node, *read], read[0]))
    parts: dict[Node | None, Part] = {}
    for node in results:
        parts.setdefault(leader(node) if node in leaders else None, Part()).results.append(node)
    order = {node: at for at, node in enumerate([*weights, *work])}
    for part in parts.values():
        needed = upstream(part.results, lambda node: order.keys() & node.leaves())
        for node in sorted(needed, key=order.__getitem__):
            (part.weights if order[node] < len(weights) else part.work).append(node)
    return list(parts.values())
