"""Times regions through the entry points that a build would give them."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from ..spec import Spec
from .worker import copy_count

_ROUNDS = 15


def region_microseconds(
    device: Any, entry: Callable[..., None], spec: Spec, symbols: Sequence[int], least: float
) -> float:
    """The median time of a call on random values, with a cold cache. It takes at `least` so long.

    `device` is a `Device`, and the current one.
    """
    tensors = spec.arguments()

    def arguments() -> list[Any]:
        # What is no tensor is a shape, which the entry point does not read.
        given: list[Any] = [0] * spec.argument_count
        for position, tensor in tensors.items():
            given[position] = device.empty(tensor.sizes(symbols), tensor.dtype)
            device.fill(given[position], position, False, 1.0)
        return given

    size = sum(tensor.byte_count(symbols) for tensor in tensors.values())
    copies = [arguments() for _ in range(copy_count(least, size))]

    def launch() -> None:
        for copy in copies:
            entry(*copy)

    launch()  # loads the kernel
    device.synchronize()
    graph = device.capture(launch)
    try:
        samples = [device.cold_microseconds(graph) for _ in range(_ROUNDS)]
    finally:
        device.release(graph)
    return statistics.median(samples) / len(copies)
