"""Measures how fast a channel's ranks reach each other, and has them all keep the same figures."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from byoc.codegen.errors import ByocError
from byoc.codegen.toolchain import cache

FORMAT_VERSION = 1
SIZES = (4 << 10, 256 << 10, 4 << 20, 32 << 20)  # in bytes
_ROUNDS, _CALLS = 3, 4
_LONG_MICROSECONDS = 5000
_SUFFIX = ".link"


@dataclass(frozen=True)
class Link:
    """`latency` is in microseconds, and `bandwidth` in bytes a microsecond, as one rank sends."""

    latency: float
    bandwidth: float

    def all_reduce_time(self, size: int, ranks: int) -> float:
        """In microseconds, for a tensor of `size` bytes."""
        return self.latency + _sent(size, ranks) / self.bandwidth


class Probe(Protocol):
    """One rank's end of what is measured."""

    rank: int
    count: int

    def place(self) -> str:
        """Equal in two runs only if this rank is on the same hardware."""

    def exchange(self, messages: list[bytes]) -> list[bytes]: ...

    def all_reduce(self, size: int, calls: int) -> None:
        """That many of `size` bytes, and a wait for the last."""


def _sent(size: int, ranks: int) -> float:
    return 2 * (ranks - 1) / ranks * size


def fitted(sizes: Sequence[int], microseconds: Sequence[float], ranks: int) -> Link:
    """With the least relative error, so that the small sizes count as much as the large."""
    sent, times = np.array([_sent(size, ranks) for size in sizes]), np.array(microseconds)
    slope, latency = np.polyfit(sent, times, 1, w=1 / times)
    if slope <= 0:  # Noise hid the bandwidth, which is at least what the largest size reached.
        return Link(float(times.min()), float(sent[-1] / times[-1]))
    return Link(max(float(latency), 0), float(1 / slope))


def _microseconds(probe: Probe, size: int, clock: Callable[[], float]) -> float:
    probe.all_reduce(size, 1)  # NCCL connects on demand, and the ranks fall into step.
    spans = []
    for _ in range(_ROUNDS):
        start = clock()
        probe.all_reduce(size, _CALLS)
        spans.append(clock() - start)
    return min(spans) / _CALLS * 1e6


def _read(key: str) -> list[float] | None:
    entry = cache.lookup(key, _SUFFIX)
    return json.loads(entry.read_text()) if entry else None


def _write(path: Path, link: Link) -> None:
    path.write_text(json.dumps(astuple(link)))


def _keep(key: str, link: Link) -> None:
    with suppress(ByocError):  # Without a cache, the next run measures again.
        cache.fetch(key, _SUFFIX, lambda path: _write(path, link))


def agreed_link(
    probe: Probe, may_measure: bool = True, clock: Callable[[], float] = time.perf_counter
) -> Link | None:
    """The same on every rank: what rank 0 kept of an earlier run, or else a new measurement.

    It is None if that is needed and any rank may not take part.
    """

    def of_each_rank(mine: object) -> list:
        return list(map(json.loads, probe.exchange([json.dumps(mine).encode()] * probe.count)))

    places, permissions = zip(*of_each_rank([probe.place(), may_measure]), strict=True)
    key, leads = cache.digest(f"link {FORMAT_VERSION}", *places), probe.rank == 0
    if kept := of_each_rank(_read(key) if leads else None)[0]:
        return Link(*kept)
    if not all(permissions):
        return None
    times: list[float] = []
    for size in SIZES:
        times.append(max(of_each_rank(_microseconds(probe, size, clock))))
        if times[-1] > max(_LONG_MICROSECONDS, 4 * times[0]):
            break  # The bandwidth shows already, and larger sizes would only take long.
    link = Link(*of_each_rank(astuple(fitted(SIZES[: len(times)], times, probe.count)))[0])
    if leads:
        _keep(key, link)
    return link
