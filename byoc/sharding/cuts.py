"""Ways to share an axis among ranks, and the search for the one that leaves a rank least."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..patterns.graph.nodes import Node
from ..patterns.graph.views import RESHAPES
from . import rules
from .bodies import Demands
from .plans import Cut
from .selections import bytes_of, extent, same
from .steps import Read

_GRAINS = (64, 8, 1)  # whole tiles along K, whole vectors, anything
# A piece that cuts across a head or a group, or is not aligned, falls out of the fast kernels.
_TORN, _UNALIGNED = 1.5, 1.25
_LEAST_GAIN = 0.9


def even(size: int, count: int, grain: int = 1) -> Cut:
    """Runs of whole grains, the longer ones first. There must be a grain for each rank."""
    units = np.array_split(np.arange(0, size, grain), count)
    return [np.arange(unit[0], min(unit[-1] + grain, size)) for unit in units]


def _within_groups(size: int, count: int, groups: int, grain: int) -> Cut:
    """With fewer groups than ranks, as of heads that share their keys."""
    shares = enumerate(np.array_split(np.arange(count), groups))
    length = size // groups
    return [at * length + run for at, ranks in shares for run in even(length, len(ranks), grain)]


def _across_groups(size: int, count: int, groups: int, grain: int) -> Cut:
    """The same run of each group, as of two halves that share their bytes."""
    starts = np.arange(0, size, size // groups)[:, None]
    return [(starts + run).ravel() for run in even(size // groups, count, grain)]


def _candidates(size: int, count: int, seen: Iterable[int], in_runs: bool) -> Iterator[Cut]:
    """The plainest first. `seen` are the lengths of the axes that this one turns into."""
    lengths = {n for length in seen if size % length == 0 for n in (length, size // length)}
    grains = list(dict.fromkeys([*_GRAINS, *sorted(lengths, reverse=True)]))
    yield from (even(size, count, grain) for grain in grains if -(-size // grain) >= count)
    for groups, grain in itertools.product(sorted(lengths - {1}), [] if in_runs else grains):
        units, rest = divmod(size // groups, grain)
        if not rest and groups < count and units >= -(-count // groups):
            yield _within_groups(size, count, groups, grain)
        if not rest and groups <= 8 and units >= count:
            yield _across_groups(size, count, groups, grain)


class Cone(NamedTuple):
    """The bindings that follow one cut, the last first. `start` gives what a share of it reads."""

    size: int
    start: Callable[[np.ndarray], Sequence[Read]]
    nodes: Sequence[Node]
    stored: Sequence[Node]

    def demands(self, kept: np.ndarray) -> Demands:
        demands = Demands()
        for node, piece in self.start(kept):
            demands.ask(node, piece)
        for node in self.nodes:
            if node in demands.wanted:
                demands.take(node, rules.step_for(node, demands.wanted[node]))
        return demands

    def _cost(self, kept: np.ndarray) -> tuple[float, int]:
        """The weights' bytes with and without penalties."""
        demands = self.demands(kept)
        held = sum(bytes_of(n, demands.wanted[n]) for n in self.stored if n in demands.wanted)
        is_torn = any(
            not same(step.held, demands.wanted[node])
            for node, step in demands.steps.items()
            if node.op in RESHAPES or node.op in ("repeat", "nn.attention", "nn.attention_bias")
        )
        is_aligned = kept[0] % 8 == 0 and (len(kept) % 8 == 0 or kept[-1] == self.size - 1)
        return held * (_TORN if is_torn else 1) * (1 if is_aligned else _UNALIGNED), held

    def best_cut(self, count: int, in_runs: bool = False) -> Cut | None:
        """None if no cut is worth its collective. With `in_runs`, each rank gets neighbours."""
        probe = self.demands(np.arange(1)).wanted
        seen = {extent(node, axis) for node, piece in probe.items() for axis in piece}
        total = sum(map(bytes_of, self.stored))
        best, least = None, float("inf")
        for cut in _candidates(self.size, count, seen, in_runs):
            worst = 0.0
            for cost, held in map(self._cost, cut):
                worst = max(worst, cost if held <= _LEAST_GAIN * total else float("inf"))
                if worst >= least:
                    break
            else:
                best, least = cut, worst
            if least * count <= total:
                break
        return best

    def form(self) -> tuple[object, ...]:
        """Equal for the same part of each layer, which then needs no search of its own."""
        nodes = (*self.nodes, *self.stored)
        return (self.size, *((node.op, node.shape, node.dtype) for node in nodes))
