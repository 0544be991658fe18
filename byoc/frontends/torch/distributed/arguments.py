"""A DTensor is one argument of a call, but may be several inputs of the functional graph."""

from typing import Any


def as_arguments(module: Any, metadata: Any, inputs: list[int]) -> list[int]:
    """From numbers of the graph's inputs to those of the arguments that they come from."""
    placeholders = module.graph.find_nodes(op="placeholder")[len(metadata.tokens) :]
    numbers = []
    for number in inputs:
        origin = placeholders[number].meta.get("desc")
        while hasattr(origin, "base"):  # a part of a subclass
            origin = origin.base
        numbers.append(getattr(origin, "idx", number))
    return numbers
