"""Host collectives over MPI. Every call is a non-blocking one, polled against the time-out."""

import hashlib
import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from .errors import CollectiveError, CollectiveUsageError, disagreement, timed_out
from .mpi_calls import TRANSFER_TAG, MpiCalls, Requests
from .ops import Op
from .transport import Transport

_SPIN_SECONDS = 0.005
_SIGNATURE_BYTES = 128

# MPI has no 16-bit floats, and some builds saturate sums of narrow integers instead of wrapping.
_WIDER = {
    "int8": "int32",
    "uint8": "uint32",
    "int16": "int32",
    "uint16": "uint32",
    "float16": "float32",
    "bfloat16": "float32",
}
_WIDER_FOR_AVERAGE = _WIDER | {"int32": "int64", "uint32": "uint64"}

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


def _average(total: np.ndarray, ranks: int) -> np.ndarray:
    if total.dtype.kind == "f":
        return total / ranks
    return (total - np.fmod(total, ranks)) // ranks  # Toward zero, as NCCL does.


class MpiTransport(Transport):
    def __init__(self, comm: Any, timeout: float) -> None:
        self._mpi = load_mpi()
        self._rank, self._count, self._timeout = comm.Get_rank(), comm.Get_size(), timeout
        self._failure: CollectiveError | None = None
        level = self._mpi.Query_thread()
        self.allows_threads = level == self._mpi.THREAD_MULTIPLE
        self._main_thread_only = level < self._mpi.THREAD_SERIALIZED
        # Checks have their own communicator, so that a check is never paired with data.
        self._data, self._control = self._duplicate(comm), self._duplicate(comm)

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
                if waited > self._timeout:
                    self._failure = timed_out(self._rank, self._timeout, str(what))
                    break
                if waited < _SPIN_SECONDS:
                    os.sched_yield()
                else:
                    time.sleep(1e-4)
        except self._mpi.Exception as error:
            self._failure = CollectiveError(f"{what} failed (has another rank died?): {error}")
        if self._failure:
            from mpi4py.run import set_abort_status

            _abandoned.append((requests, post))
            # MPI_Finalize would wait for the missing rank; this ends the job at exit instead.
            set_abort_status(1)
            raise self._failure

    def exchange(self, messages: list[bytes]) -> list[bytes]:
        what = "a set-up exchange"
        sources = [np.frombuffer(message, np.uint8) for message in messages]
        sizes = np.array([source.size for source in sources], np.int64)
        reply_sizes = np.empty_like(sizes)
        self._complete(what, lambda: [self._control.comm.Ialltoall(sizes, reply_sizes)])
        replies = [np.empty(size, np.uint8) for size in reply_sizes]
        self._complete(what, lambda: self._control.trade(sources, replies))
        return [reply.tobytes() for reply in replies]

    def agree(self, groups: list[list[Op]]) -> None:
        calls: list[str] = []
        for group in groups:
            names = [str(op) for op in group if not op.pairwise]
            if names and calls:
                names[0] += " in a new group"
            calls += names
        if calls:
            self._compare_collectives(calls)
        pairs = [op for group in groups for op in group if op.pairwise and op.peer != self._rank]
        if pairs:
            self._compare_pairs(pairs)

    def _compare_collectives(self, calls: list[str]) -> None:
        text = "\n".join([*calls, "no further collective"]).encode()
        digest = hashlib.sha256(text).digest()
        digests = bytearray(len(digest) * self._count)
        self._complete(calls[0], lambda: [self._control.comm.Iallgather(digest, digests)])
        if digests == digest * self._count:
            return
        lists = [reply.decode().split("\n") for reply in self.exchange([text] * self._count)]
        for other, theirs in enumerate(lists):
            for expected, found in zip(lists[0], theirs, strict=False):
                if expected != found:
                    raise disagreement(0, expected, other, found)

    def _compare_pairs(self, pairs: list[Op]) -> None:
        # Both ends list transfers toward the higher rank first, which pairs sends with receives.
        pairs.sort(key=lambda op: (op.kind == "send") != (self._rank < (op.peer or 0)))
        replies = [bytearray(_SIGNATURE_BYTES) for _ in pairs]

        def post() -> Requests:
            comm = self._control.comm
            sends = [comm.Isend(str(op).encode(), op.peer, TRANSFER_TAG) for op in pairs]
            receives = zip(replies, pairs, strict=True)
            return sends + [comm.Irecv(reply, op.peer, TRANSFER_TAG) for reply, op in receives]

        self._complete(pairs[0], post)
        for op, reply in zip(pairs, replies, strict=True):
            theirs = reply.rstrip(b"\0").decode()
            opposite = "recv" if op.kind == "send" else "send"
            if not theirs.startswith(f"{opposite} of {op.payload} "):
                if theirs.startswith(op.kind):
                    theirs += "; record an exchange in one command buffer"
                raise disagreement(self._rank, str(op), op.peer or 0, theirs)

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
        copy = op.stage_send or (op.kind != "broadcast" and op.send.overlaps(op.recv))
        if op.reduction is None:
            return op.send.as_bytes().copy() if copy else op.send.as_bytes()
        wider = _WIDER_FOR_AVERAGE if op.reduction == "avg" else _WIDER
        return op.send.as_values().astype(wider.get(op.send.dtype, op.send.dtype), copy=copy)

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

            def finish() -> None:
                result = _average(total, self._count) if op.reduction == "avg" else total
                with np.errstate(over="ignore"):
                    np.copyto(target, result, casting="unsafe")

            finishers.append(finish)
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
