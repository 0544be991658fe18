"""Finds a build by AOTAutograd's graph. That has seen through users' code, and serves training."""

import functools
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

import torch

from ....caching.context import context_of
from ....caching.slots import Slot
from ..report import Summary
from ..sizes import example
from . import keys
from .guards import Guards
from .recipes import built_from, recipe_of

if TYPE_CHECKING:
    from ....compiler.options import Options


def _node_data(node: Any) -> list[Any]:
    """A report has the names of nodes."""
    is_custom = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace != "aten"
    declared = [str(node.target._schema), sorted(map(str, node.target.tags))] if is_custom else []
    marks = {key: repr(mark) for key, mark in node.meta.items() if key.startswith("byoc")}
    bindings = str(node.meta.get("unbacked_bindings"))
    return [node.name, keys.described(example(node)), declared, marks, bindings]


def built(
    module: Any, weights: Collection[int], options: "Options", build: Callable[..., Any]
) -> tuple[Callable[..., Any], Summary, dict[str, Any] | None]:
    """What `build` gives for the first three, and what the cache has of it."""
    guards, cards = Guards(), functools.cache(lambda: keys.cards_of(module))

    def subject() -> Any:
        graph = keys.graph_data(module, _node_data)
        return graph, sorted(weights), guards.before(), cards(), keys.modes()

    def opened(data: dict[str, Any]) -> Any:
        guards.check(data["guards"])
        function = built_from(data["recipe"], lambda: options)
        guards.assume(data["guards"])
        return function, function.summary, data

    slot = Slot("a functional graph", subject, lambda: context_of(options, bool(cards())))
    if found := slot.read(opened):
        return found
    function, summary = build(module, weights, options)
    data = slot.write(
        lambda: {"guards": guards.added(), "recipe": recipe_of(function), "cards": cards()}
    )
    return function, summary, data
