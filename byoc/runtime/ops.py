"""One collective, checked before anything is sent."""

import operator
from dataclasses import dataclass
from typing import Any

from byoc.codegen.collective.reductions import REDUCIBLE, REDUCING_KINDS, REDUCTIONS

from .buffers import Buffer, as_buffer, require_alike
from .errors import CollectiveUsageError

# In the order of `Kind` in byoc/collective.h.
KINDS = (
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast",
    "reduce",
    "reduce_scatter",
    "send",
    "recv",
)

_PEER_WORDS = {
    "broadcast": "with root",
    "reduce": "with root",
    "send": "to rank",
    "recv": "from rank",
}


@dataclass(frozen=True)
class Op:
    kind: str
    reduction: str | None
    peer: int | None
    count: int  # In one rank's piece, for all_gather, all_to_all and reduce_scatter.
    send: Buffer | None
    recv: Buffer | None
    stage_send: bool = False  # Its group overwrites `send`, so a copy is sent.

    @property
    def buffer(self) -> Buffer:
        buffer = self.send or self.recv
        assert buffer is not None
        return buffer

    @property
    def pairwise(self) -> bool:
        return self.kind in ("send", "recv")

    @property
    def payload(self) -> str:
        return f"{self.count} {self.buffer.dtype}"

    def __str__(self) -> str:
        reduction = f"({self.reduction})" if self.reduction else ""
        peer = "" if self.peer is None else f" {_PEER_WORDS[self.kind]} {self.peer}"
        return f"{self.kind}{reduction} of {self.payload}{peer}"


def checked_integer(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise CollectiveUsageError(f"{name} must be an integer, not {value!r}") from None


def checked_reduction(what: str, reduction: Any, dtype: str, allowed: tuple[str, ...]) -> None:
    if not isinstance(reduction, str) or reduction not in allowed:
        names = ", ".join(allowed)
        raise CollectiveUsageError(
            f"{what}: the reduction must be one of {names}, not {reduction!r}"
        )
    if dtype not in REDUCIBLE:
        raise CollectiveUsageError(f"{what} cannot reduce {dtype}; it takes {', '.join(REDUCIBLE)}")


def make_op(
    rank: int, ranks: int, kind: str, send: Any, recv: Any, reduction: Any, peer: Any
) -> Op:
    if kind not in KINDS:
        raise CollectiveUsageError(f"{kind!r} is no collective; the kinds are {', '.join(KINDS)}")
    peer = _checked_peer(kind, peer, ranks)
    reads = kind != "recv" and (kind != "broadcast" or peer == rank)
    writes = kind != "send" and (kind != "reduce" or peer == rank)
    # An in-place broadcast or reduce names its one tensor twice on every rank.
    spare_allowed = kind in ("broadcast", "reduce") and send is recv
    for role, tensor, needed in (("send", send, reads), ("recv", recv, writes)):
        if needed and tensor is None:
            raise CollectiveUsageError(f"{kind} needs a {role} buffer on rank {rank}")
        if not needed and tensor is not None and not spare_allowed:
            raise CollectiveUsageError(f"{kind} takes no {role} buffer on rank {rank}; pass None")
    source = None if send is None else as_buffer(send, f"{kind}'s send buffer")
    target = None if recv is None else as_buffer(recv, f"{kind}'s recv buffer", written=writes)
    either = source or target
    assert either is not None
    if kind in REDUCING_KINDS:
        checked_reduction(kind, reduction, either.dtype, REDUCTIONS)
    elif reduction is not None:
        raise CollectiveUsageError(f"{kind} has no reduction, but {reduction!r} was given")
    count = _checked_count(kind, rank, ranks, source, target) if source and target else either.size
    return Op(kind, reduction, peer, count, source, target)


def _checked_peer(kind: str, peer: Any, ranks: int) -> int | None:
    if kind not in _PEER_WORDS:
        if peer is not None:
            raise CollectiveUsageError(f"{kind} has no root or peer, but {peer!r} was given")
        return None
    name = f"{kind}'s {'peer' if kind in ('send', 'recv') else 'root'}"
    number = checked_integer(peer, name)
    if not 0 <= number < ranks:
        raise CollectiveUsageError(f"{name} is {number}, but the ranks are 0 to {ranks - 1}")
    return number


def _checked_count(kind: str, rank: int, ranks: int, send: Buffer, recv: Buffer) -> int:
    require_alike(kind, send, recv)
    count = send.size
    if kind in ("all_to_all", "reduce_scatter"):
        count, spare = divmod(send.size, ranks)
        if spare:
            raise CollectiveUsageError(
                f"{kind} cannot split {send.size} elements among {ranks} ranks"
            )
    expected = count * ranks if kind in ("all_gather", "all_to_all") else count
    if recv.size != expected:
        raise CollectiveUsageError(
            f"{kind} of {send.size} elements among {ranks} ranks needs a recv buffer of "
            f"{expected}, not {recv.size}"
        )
    own_piece = rank * count * send.itemsize
    distance, rule = {
        "all_gather": (-own_piece, "send must be this rank's piece of recv"),
        "reduce_scatter": (own_piece, "recv must be this rank's piece of send"),
    }.get(kind, (0, "they must be the same memory"))
    if send.overlaps(recv) and recv.address - send.address != distance:
        raise CollectiveUsageError(f"{kind}: the buffers overlap; in place, {rule}")
    return count


def require_own_transfers_paired(group: list[Op], rank: int) -> None:
    sent, received = (
        [op.payload for op in group if op.kind == kind and op.peer == rank]
        for kind in ("send", "recv")
    )
    if sent != received:
        raise CollectiveUsageError(
            f"rank {rank} sends {sent} to itself but receives {received} from itself; record "
            "each such send beside its recv in one command buffer"
        )
