"""Follows a graph's edges."""

from collections.abc import Callable, Iterable

from .nodes import Node


def upstream(roots: Iterable[Node], sources: Callable[[Node], Iterable[Node]]) -> set[Node]:
    found, pending = set[Node](), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += sources(node)
    return found
