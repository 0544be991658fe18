"""Host collectives for ranks that PyTorch brought together.

Gloo's own collectives lack some types, and do not say which rank they wait for. So each is made of
transfers between two ranks, and a reduction combines its values in rank order.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .gloo_links import GlooLinks, Transfer
from .ops import Op
from .peers import PeerTransport, must_copy, reduced_type

_CHECK_TAG, _PAIR_CHECK_TAG, _COLLECTIVE_TAG, _TRANSFER_TAG = range(4)
_COMBINE = {"sum": np.add, "avg": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}

Pieces = Mapping[int, np.ndarray]  # by rank
Finisher = Callable[[], list[Transfer]]


def _as_array(message: bytes) -> np.ndarray:
    return np.frombuffer(bytearray(message), np.uint8)


class GlooTransport(PeerTransport):
    def __init__(self, store: Any, rank: int, count: int, timeout: float) -> None:
        """Every rank is here, and nothing else uses `store`."""
        super().__init__(rank, count, timeout)
        self._links = GlooLinks(store, rank, count, timeout)

    def _trade(self, sources: Pieces, targets: Pieces, tag: int) -> list[Transfer]:
        transfers: list[Transfer] = []
        for peer, target in targets.items():
            if peer == self._rank:
                target.view(np.uint8)[:] = sources[peer].view(np.uint8)
            else:
                transfers += self._links.recv(target, peer, tag)
        for peer, source in sources.items():
            transfers += self._links.send(source, peer, tag) if peer != self._rank else []
        return transfers

    def _pieces(self, array: np.ndarray) -> Pieces:
        return dict(enumerate(np.array_split(array, self._count)))

    def _to_all(self, array: np.ndarray) -> Pieces:
        return dict.fromkeys(range(self._count), array)

    def _check(self, what: object, sources: Pieces, targets: Pieces) -> None:
        self._links.complete(what, self._trade(sources, targets, _CHECK_TAG))

    def _gather(self, what: object, mine: bytes) -> bytes:
        everyones = np.empty(len(mine) * self._count, np.uint8)
        self._check(what, self._to_all(_as_array(mine)), self._pieces(everyones))
        return everyones.tobytes()

    def _swap(self, what: object, peers: list[int], messages: list[bytes]) -> list[bytes]:
        replies = [np.empty(len(message), np.uint8) for message in messages]
        transfers: list[Transfer] = []
        for peer, message, reply in zip(peers, messages, replies, strict=True):
            transfers += self._trade({peer: _as_array(message)}, {peer: reply}, _PAIR_CHECK_TAG)
        self._links.complete(what, transfers)
        return [reply.tobytes() for reply in replies]

    def exchange(self, messages: list[bytes]) -> list[bytes]:
        what = "a set-up exchange"
        sizes = np.array(list(map(len, messages)), np.int64)
        reply_sizes = np.empty_like(sizes)
        self._check(what, self._pieces(sizes), self._pieces(reply_sizes))
        replies = [np.empty(size, np.uint8) for size in reply_sizes]
        self._check(what, dict(enumerate(map(_as_array, messages))), dict(enumerate(replies)))
        return [reply.tobytes() for reply in replies]

    def run(self, group: list[Op]) -> None:
        # Copies are taken before any receive is posted.
        sources = [self._source(op) for op in group]
        own = [s for op, s in zip(group, sources, strict=True) if self._sends_to_itself(op)]
        collectives: list[Transfer] = []
        last: list[Transfer] = []
        finishers: list[Finisher] = []
        for op, source in zip(group, sources, strict=True):
            if op.reduction:
                collectives += self._post_reduction(op, source, finishers)
            elif not op.pairwise:
                collectives += self._post_move(op, source)
            elif not self._sends_to_itself(op):
                peer = op.peer or 0
                sent = {peer: own.pop(0)} if peer == self._rank else {}
                ends = (sent, {peer: op.recv.as_bytes()}) if op.recv else ({peer: source}, {})
                last += self._trade(*ends, _TRANSFER_TAG)
        what = group[0] if group else "nothing"
        self._links.complete(what, collectives)
        self._links.complete(what, [t for finish in finishers for t in finish()] + last)

    def _sends_to_itself(self, op: Op) -> bool:
        return op.kind == "send" and op.peer == self._rank

    @staticmethod
    def _source(op: Op) -> Any:
        if op.send is None:
            return None
        source = op.send.as_values() if op.reduction else op.send.as_bytes()
        return source.copy() if must_copy(op) else source

    def _post_move(self, op: Op, source: Any) -> list[Transfer]:
        assert op.recv is not None
        target = op.recv.as_bytes()
        if op.kind == "broadcast":
            sources = self._to_all(source) if op.peer == self._rank else {}
            return self._trade(sources, {op.peer or 0: target}, _COLLECTIVE_TAG)
        sources = self._to_all(source) if op.kind == "all_gather" else self._pieces(source)
        return self._trade(sources, self._pieces(target), _COLLECTIVE_TAG)

    def _post_reduction(self, op: Op, source: Any, finishers: list[Finisher]) -> list[Transfer]:
        """Each rank reduces one piece, or the root all. An all-reduce then shares the pieces."""
        sources = {op.peer or 0: source} if op.kind == "reduce" else self._pieces(source)
        if op.recv is None or self._rank not in sources:
            return self._trade(sources, {}, _COLLECTIVE_TAG)
        terms = np.empty((self._count, sources[self._rank].size), source.dtype)
        target = op.recv.as_values()
        shared = self._pieces(target) if op.kind == "all_reduce" else {}
        mine = shared.get(self._rank, target)

        def finish() -> list[Transfer]:
            with np.errstate(all="ignore"):
                total = _COMBINE[op.reduction or ""].reduce(terms, dtype=reduced_type(op))
            self._store_total(op, total, mine)
            return self._trade(dict.fromkeys(shared, mine), shared, _COLLECTIVE_TAG)

        finishers.append(finish)
        return self._trade(sources, dict(enumerate(terms)), _COLLECTIVE_TAG)

    def close(self) -> None:
        self._links.close()
