"""Host collectives over MPI. Every call is a non-blocking one, polled against the time-out."""

import contextlib
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .errors import CollectiveError, CollectiveUsageError, timed_out, who
from .mpi_calls import ROLL_CALL_TAG, MpiCalls, Requests
from .ops import Op
from .peers import PeerTransport, must_copy, reduced_type
from .transport import Transport

_SPIN_SECONDS = 0.005
_ROLL_CALL_SECONDS = 1.0

# MPI may still touch the buffers of a request that timed out.
_abandoned: list[Any] = []


def load_mpi() -> Any:
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise CollectiveError(
            f"this channel needs mpi4py and an MPI library (the `mpi` extra): {error}"
        ) from error
    return MPI


class MpiTransport(PeerTransport):
    def __init__(self, comm: Any, timeout: float) -> None:
        self._mpi = load_mpi()
        super().__init__(comm.Get_rank(), comm.Get_size(), timeout)
        self._failure: CollectiveError | None = None
        level = self._mpi.Query_thread()
        self.allows_threads = level == self._mpi.THREAD_MULTIPLE
        self._main_thread_only = level < self._mpi.THREAD_SERIALIZED
        # Checks have their own communicator, so that a check is never paired with data.
        self._is_open = False
        self._data, self._control = self._duplicate(comm), self._duplicate(comm)
        self._is_open = True

    def _duplicate(self, comm: Any) -> MpiCalls:
        self._require_permitted_thread()
        duplicate, request = comm.Idup()
        self._complete("the other ranks to open the channel", lambda: [request])
        return MpiCalls(self._mpi, duplicate)

    def _require_permitted_thread(self) -> None:
        if self._main_thread_only and not self._mpi.Is_thread_main():
            raise CollectiveUsageError(
                "MPI was started for its main thread alone; call from that thread, or leave "
                "mpi4py's thread level at 'multiple'"
            )

    def _complete(self, what: object, post: Callable[[], Requests]) -> None:
        self._require_permitted_thread()
        if self._failure:
            raise self._failure
        requests, start = [], time.monotonic()
        try:
            requests = post()
            while not self._mpi.Request.Testall(requests):
                waited = time.monotonic() - start
                if waited < _SPIN_SECONDS:
                    os.sched_yield()
                elif waited > self._timeout or self._hears_roll_call():
                    seconds = min(self._timeout, round(waited, 3))
                    self._failure = timed_out(self._rank, seconds, str(what), self._roll_call())
                    break
                else:
                    time.sleep(1e-4)
        except self._mpi.Exception as error:
            cause = f"{who(self._roll_call())} may have died"
            self._failure = CollectiveError(f"{what} failed ({cause}): {error}")
        if self._failure:
            from mpi4py.run import set_abort_status

            _abandoned.append((requests, post))
            # MPI_Finalize would wait for the missing rank; this ends the job at exit instead.
            set_abort_status(1)
            raise self._failure

    def _hears_roll_call(self) -> bool:
        return self._is_open and self._control.comm.Iprobe(tag=ROLL_CALL_TAG)

    def _roll_call(self) -> list[int]:
        """The ranks that are silent. Each that waits on this channel answers, and fails too."""
        if not self._is_open:
            return []
        comm, silent = self._control.comm, [p for p in range(self._count) if p != self._rank]
        for peer in silent:
            with contextlib.suppress(self._mpi.Exception):
                _abandoned.append(comm.Isend(b"", peer, ROLL_CALL_TAG))
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while silent and time.monotonic() < deadline:
            time.sleep(1e-3)
            for peer in list(silent):
                with contextlib.suppress(self._mpi.Exception):
                    if comm.Iprobe(peer, ROLL_CALL_TAG):
                        silent.remove(peer)
        return silent

    def exchange(self, messages: list[bytes]) -> list[bytes]:
        what = "a set-up exchange"
        sources = [np.frombuffer(message, np.uint8) for message in messages]
        sizes = np.array([source.size for source in sources], np.int64)
        reply_sizes = np.empty_like(sizes)
        self._complete(what, lambda: [self._control.comm.Ialltoall(sizes, reply_sizes)])
        replies = [np.empty(size, np.uint8) for size in reply_sizes]
        self._complete(what, lambda: self._control.trade(sources, replies))
        return [reply.tobytes() for reply in replies]

    def _gather(self, what: object, mine: bytes) -> bytes:
        everyones = bytearray(len(mine) * self._count)
        self._complete(what, lambda: [self._control.comm.Iallgather(mine, everyones)])
        return bytes(everyones)

    def _swap(self, what: object, peers: list[int], messages: list[bytes]) -> list[bytes]:
        sources = [np.frombuffer(message, np.uint8) for message in messages]
        replies = [np.empty_like(source) for source in sources]

        def post() -> Requests:
            requests = []
            for peer, source, reply in zip(peers, sources, replies, strict=True):
                requests += self._control.send(source, peer) + self._control.recv(reply, peer)
            return requests

        self._complete(what, post)
        return [reply.tobytes() for reply in replies]

    def run(self, group: list[Op]) -> None:
        finishers: list[Callable[[], None]] = []
        # Copies are taken before any receive is posted.
        sources = [self._source(op) for op in group]

        def post() -> Requests:
            requests = []
            for op, source in zip(group, sources, strict=True):
                if op.reduction:
                    requests += self._post_reduction(op, source, finishers)
                else:
                    requests += self._post(op, source)
            return requests

        self._complete(group[0] if group else "nothing", post)
        for finish in finishers:
            finish()

    def _source(self, op: Op) -> Any:
        if op.send is None:
            return None
        if op.reduction is None:
            return op.send.as_bytes().copy() if must_copy(op) else op.send.as_bytes()
        return op.send.as_values().astype(reduced_type(op), copy=must_copy(op))

    def _post(self, op: Op, source: Any) -> Requests:
        peer = op.peer or 0
        if op.recv is None:
            return self._data.send(source, peer)
        target = op.recv.as_bytes()
        if op.kind == "recv":
            return self._data.recv(target, peer)
        if op.kind == "broadcast":
            if peer == self._rank and not op.recv.overlaps(op.send):
                target[:] = source
            return self._data.broadcast(target, peer)
        start = self._data.all_gather if op.kind == "all_gather" else self._data.all_to_all
        return start(source, target)

    def _post_reduction(self, op: Op, source: Any, finishers: list[Callable[[], None]]) -> Requests:
        mpi, root = self._mpi, op.peer or 0
        how = {"prod": mpi.PROD, "min": mpi.MIN, "max": mpi.MAX}.get(op.reduction or "", mpi.SUM)
        if op.recv is None or (op.kind == "reduce" and root != self._rank):
            return self._data.reduce(source, None, how, root)
        target = total = op.recv.as_values()
        if source.dtype != target.dtype or op.reduction == "avg":
            total = np.empty(op.count, source.dtype)
            finishers.append(lambda: self._store_total(op, total, target))
        if op.kind == "reduce":
            return self._data.reduce(source, total, how, root)
        start = self._data.all_reduce if op.kind == "all_reduce" else self._data.reduce_scatter
        return start(source, total, how)

    def split(self, color: int | None, rank: int) -> Transport | None:
        # Split has no non-blocking form, but the caller has just heard from every rank.
        comm = self._control.comm.Split(self._mpi.UNDEFINED if color is None else color, rank)
        if color is None:
            return None
        transport = MpiTransport(comm, self._timeout)
        comm.Free()
        return transport

    def close(self) -> None:
        if not self._failure and not self._mpi.Is_finalized():
            self._data.comm.Free()
            self._control.comm.Free()
