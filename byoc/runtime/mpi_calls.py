"""MPI's non-blocking calls, on flat arrays of any length.

Before MPI 4, and so in Open MPI 4 and 5, a count is a C int. Long arrays go in slices.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

SLICE_BYTES = 1 << 30
# A rank may post its own transfers before or after a collective that is made of transfers.
_TRANSFER_TAG, _TRADE_TAG, ROLL_CALL_TAG = 0, 1, 2

Requests = list[Any]


def _slices(array: np.ndarray) -> list[np.ndarray]:
    step = SLICE_BYTES // array.itemsize
    return [array[first : first + step] for first in range(0, array.size, step)]


class MpiCalls:
    """Reductions take 32-bit and 64-bit types, and all else takes bytes. No arrays may overlap."""

    def __init__(self, mpi: Any, comm: Any) -> None:
        self.comm = comm
        self._mpi, self._rank, self._count = mpi, comm.Get_rank(), comm.Get_size()

    def send(self, source: np.ndarray, peer: int, tag: int = _TRANSFER_TAG) -> Requests:
        return [self.comm.Isend(part, peer, tag) for part in _slices(source)]

    def recv(self, target: np.ndarray, peer: int, tag: int = _TRANSFER_TAG) -> Requests:
        return [self.comm.Irecv(part, peer, tag) for part in _slices(target)]

    def trade(self, sources: Sequence[np.ndarray], targets: Sequence[np.ndarray]) -> Requests:
        """Source i goes to rank i, and target i comes from it."""
        requests = []
        for peer, (source, target) in enumerate(zip(sources, targets, strict=True)):
            requests += self.recv(target, peer, _TRADE_TAG) + self.send(source, peer, _TRADE_TAG)
        return requests

    def broadcast(self, array: np.ndarray, root: int) -> Requests:
        return [self.comm.Ibcast(part, root) for part in _slices(array)]

    def all_gather(self, source: np.ndarray, target: np.ndarray) -> Requests:
        if target.nbytes <= SLICE_BYTES:
            return [self.comm.Iallgather(source, target)]
        return self.trade([source] * self._count, np.split(target, self._count))

    def all_to_all(self, source: np.ndarray, target: np.ndarray) -> Requests:
        if target.nbytes <= SLICE_BYTES:
            return [self.comm.Ialltoall(source, target)]
        return self.trade(np.split(source, self._count), np.split(target, self._count))

    def all_reduce(self, source: np.ndarray, target: np.ndarray, how: Any) -> Requests:
        pairs = zip(self._typed_slices(source), self._typed_slices(target), strict=True)
        return [self.comm.Iallreduce(part, total, how) for part, total in pairs]

    def reduce(self, source: np.ndarray, target: Any, how: Any, root: int) -> Requests:
        """Only the root needs a target."""
        parts = self._typed_slices(source)
        totals = self._typed_slices(target) if root == self._rank else [None] * len(parts)
        pairs = zip(parts, totals, strict=True)
        return [self.comm.Ireduce(part, total, how, root) for part, total in pairs]

    def reduce_scatter(self, source: np.ndarray, target: np.ndarray, how: Any) -> Requests:
        if source.nbytes <= SLICE_BYTES:
            return [self.comm.Ireduce_scatter_block(self._typed(source), self._typed(target), how)]
        pieces = enumerate(np.split(source, self._count))
        return [
            posted for root, piece in pieces for posted in self.reduce(piece, target, how, root)
        ]

    def _typed(self, array: np.ndarray) -> Any:
        name = {"float32": "FLOAT", "float64": "DOUBLE"}.get(array.dtype.name)
        return [array, getattr(self._mpi, name or f"{array.dtype.name.upper()}_T")]

    def _typed_slices(self, array: np.ndarray) -> list[Any]:
        return [self._typed(part) for part in _slices(array)]
