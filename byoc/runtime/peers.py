"""What MPI and gloo share: how ranks compare their calls, and in which types they reduce."""

import hashlib
from abc import ABC, abstractmethod

import numpy as np

from .errors import disagreement
from .ops import Op
from .transport import Transport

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


def reduced_type(op: Op) -> str:
    """The type in which a reduction combines its values."""
    wider = _WIDER_FOR_AVERAGE if op.reduction == "avg" else _WIDER
    return wider.get(op.buffer.dtype, op.buffer.dtype)


def must_copy(op: Op) -> bool:
    """Whether what it sends is overwritten while it runs."""
    return op.stage_send or (op.kind != "broadcast" and op.buffer.overlaps(op.recv))


class PeerTransport(Transport, ABC):
    def __init__(self, rank: int, count: int, timeout: float) -> None:
        self._rank, self._count, self._timeout = rank, count, timeout

    @abstractmethod
    def _gather(self, what: object, mine: bytes) -> bytes:
        """Every rank's bytes, which are equally many, end to end."""

    @abstractmethod
    def _swap(self, what: object, peers: list[int], messages: list[bytes]) -> list[bytes]:
        """Send each message to its peer, and take one of the same length from that peer."""

    def _store_total(self, op: Op, total: np.ndarray, target: np.ndarray) -> None:
        if op.reduction == "avg" and total.dtype.kind == "f":
            total = total / self._count
        elif op.reduction == "avg":
            total = (total - np.fmod(total, self._count)) // self._count  # Toward zero, as in NCCL.
        with np.errstate(over="ignore"):
            np.copyto(target, total, casting="unsafe")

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
        if self._gather(calls[0], digest) == digest * self._count:
            return
        lists = [reply.decode().split("\n") for reply in self.exchange([text] * self._count)]
        for other, theirs in enumerate(lists):
            for expected, found in zip(lists[0], theirs, strict=False):
                if expected != found:
                    raise disagreement(0, expected, other, found)

    def _compare_pairs(self, pairs: list[Op]) -> None:
        # Both ends list transfers toward the higher rank first, which pairs sends with receives.
        pairs.sort(key=lambda op: (op.kind == "send") != (self._rank < (op.peer or 0)))
        signatures = [str(op).encode().ljust(_SIGNATURE_BYTES) for op in pairs]
        replies = self._swap(pairs[0], [op.peer or 0 for op in pairs], signatures)
        for op, reply in zip(pairs, replies, strict=True):
            theirs = reply.decode().rstrip()
            opposite = "recv" if op.kind == "send" else "send"
            if not theirs.startswith(f"{opposite} of {op.payload} "):
                if theirs.startswith(op.kind):
                    theirs += "; record an exchange in one command buffer"
                raise disagreement(self._rank, str(op), op.peer or 0, theirs)
