"""A sparse exchange between roots, which ranks own, and leaves, which each point at one root."""

import functools
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tvm_ffi

from .buffers import Buffer, as_buffer, require_alike
from .channel import Channel
from .device import DeviceEngine, DeviceHandle, pack_group, reduction_code
from .errors import CollectiveUsageError, RankMismatchError
from .handle import Handle
from .ops import Op, checked_integer, checked_reduction
from .transport import Transport

_COMBINE: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}
_INDICES, _ERROR = b"i", b"e"


@dataclass
class _Route:
    """One direction. Rows are staged as [to others | to this rank | from others], so that one
    kernel packs the first two parts and one unpacks the last two, and local rows skip the network.
    """

    packed: np.ndarray
    unpacked: np.ndarray
    local_rows: int
    transfers: list[tuple[str, int, int, int]]  # Kind, peer, first staged row, rows.
    uploads: dict[str, int] = field(default_factory=dict)

    @classmethod
    def between(cls, outgoing: list[np.ndarray], incoming: list[np.ndarray], rank: int) -> "_Route":
        others = [peer for peer in range(len(outgoing)) if peer != rank]
        parts = [("send", peer, outgoing[peer]) for peer in [*others, rank]]
        parts += [("recv", peer, incoming[peer]) for peer in others]
        transfers, first = [], 0
        for kind, peer, rows in parts:
            if peer != rank and len(rows):
                transfers.append((kind, peer, first, len(rows)))
            first += len(rows)
        packed = np.concatenate([outgoing[peer] for peer in [*others, rank]])
        unpacked = np.concatenate([incoming[peer] for peer in [rank, *others]])
        return cls(packed, unpacked, len(outgoing[rank]), transfers)

    @property
    def first_arrival(self) -> int:
        return len(self.packed) - self.local_rows

    @property
    def staged_rows(self) -> int:
        return self.first_arrival + len(self.unpacked)

    @functools.cached_property
    def targets(self) -> np.ndarray:
        return np.unique(self.unpacked)

    @functools.cached_property
    def reduction_table(self) -> np.ndarray:
        """The targets, the offsets of their contributions, and those, in order of arrival."""
        sources = np.argsort(self.unpacked, kind="stable")
        offsets = np.searchsorted(self.unpacked[sources], self.targets)
        return np.concatenate([self.targets, offsets, [len(sources)], sources])

    def on_device(self, engine: DeviceEngine, array: str) -> int:
        if array not in self.uploads:
            data = getattr(self, array).astype(np.int64).tobytes()
            self.uploads[array] = engine.lib.upload(engine.address, data or b"\0")
            freeing = weakref.finalize(
                self, engine.lib.free_upload, engine.address, self.uploads[array]
            )
            freeing.atexit = False
        return self.uploads[array]

    def ops(self, like: Buffer, staging: Any, address: int) -> list[Op]:
        width = math.prod(like.shape[1:])
        ops = []
        for kind, peer, first, rows in self.transfers:
            start = address + first * width * like.itemsize
            part = Buffer(staging, start, (rows * width,), like.dtype, like.itemsize, like.device)
            buffers = (part, None) if kind == "send" else (None, part)
            ops.append(Op(kind, None, peer, part.size, *buffers))
        return ops


class Exchange:
    """A broadcast or a reduce that has begun. Until it ends, do not write its source."""

    def __init__(self, finish: Callable[[], Handle]) -> None:
        self._finish: Callable[[], Handle] | None = finish

    def end(self) -> Handle:
        """Write the target: at once on the host, and in the current stream on a device."""
        finish, self._finish = self._finish, None
        if finish is None:
            raise CollectiveUsageError("this exchange has already ended")
        return finish()


class StarForest:
    """Leaf i points at row `roots[i]` of rank `ranks[i]`; this rank owns `root_count` rows.

    Leaf i is row i of the leaf tensor, or row `leaves[i]`. Every rank of the channel must take part
    in the set-up, and an error on one is raised on all.
    """

    def __init__(
        self, channel: Channel, root_count: int, ranks: Any, roots: Any, leaves: Any = None
    ) -> None:
        self._channel = channel
        self._root_count, self._leaves_listed = root_count, leaves is not None
        count_text = str(root_count).encode()
        root_counts = channel.exchange([count_text] * channel.count)
        try:
            leaf_rows, wanted = _edges_by_owner(root_counts, root_count, ranks, roots, leaves)
            messages = [_INDICES + rows.tobytes() for rows in wanted]
        except CollectiveUsageError as error:
            messages = [_ERROR + str(error).encode()] * channel.count
        replies = channel.exchange(messages)
        for rank, reply in enumerate(replies):
            if reply.startswith(_ERROR):
                raise CollectiveUsageError(f"star forest on rank {rank}: {reply[1:].decode()}")
        root_rows = [np.frombuffer(reply[1:], np.int64) for reply in replies]
        self._to_leaves = _Route.between(root_rows, leaf_rows, channel.rank)
        self._to_roots = _Route.between(leaf_rows, root_rows, channel.rank)
        self._leaf_count = int(self._to_leaves.unpacked.max(initial=-1)) + 1

    def broadcast_begin(self, roots: Any, leaves: Any) -> Exchange:
        """Begin to copy each root's row to its leaves."""
        source = as_buffer(roots, "the root tensor")
        target = as_buffer(leaves, "the leaf tensor", written=True)
        self._check_tensors(source, target)
        return self._begin(self._to_leaves, source, target, None)

    def reduce_begin(self, leaves: Any, roots: Any, *, op: str = "sum") -> Exchange:
        """Begin to combine each leaf's row into what its root holds, in a fixed order."""
        source = as_buffer(leaves, "the leaf tensor")
        target = as_buffer(roots, "the root tensor", written=True)
        self._check_tensors(target, source)
        checked_reduction("a star forest", op, source.dtype, tuple(_COMBINE))
        return self._begin(self._to_roots, source, target, op)

    def broadcast(self, roots: Any, leaves: Any) -> Handle:
        return self.broadcast_begin(roots, leaves).end()

    def reduce(self, leaves: Any, roots: Any, *, op: str = "sum") -> Handle:
        return self.reduce_begin(leaves, roots, op=op).end()

    def _check_tensors(self, roots: Buffer, leaves: Buffer) -> None:
        require_alike("star forest", roots, leaves)
        if not roots.shape or not leaves.shape or roots.shape[1:] != leaves.shape[1:]:
            raise CollectiveUsageError(
                f"roots of shape {roots.shape} and leaves of shape {leaves.shape} do not have "
                "rows of one shape"
            )
        if roots.shape[0] != self._root_count:
            raise CollectiveUsageError(
                f"the root tensor has {roots.shape[0]} rows, but this rank owns {self._root_count}"
            )
        spare_rows = leaves.shape[0] - self._leaf_count
        if spare_rows < 0 or (spare_rows and not self._leaves_listed):
            raise CollectiveUsageError(
                f"the leaf tensor has {leaves.shape[0]} rows, but leaves fill {self._leaf_count}"
            )

    def _begin(self, route: _Route, source: Buffer, target: Buffer, op: str | None) -> Exchange:
        if source.device is None:
            return _begin_on_host(self._channel, route, source, target, op)
        engine = self._channel.device_engine(source.device)
        return _begin_on_device(engine, route, source, target, op)


def _indices(values: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except (TypeError, ValueError) as error:
        raise CollectiveUsageError(f"{name} must be integers on the host: {error}") from error
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise CollectiveUsageError(f"{name} must be a flat list of integers")
    array = array.astype(np.int64)
    if (array < 0).any():
        raise CollectiveUsageError(f"{name} holds the negative index {array.min()}")
    return array


def _edges_by_owner(
    root_counts: list[bytes], root_count: Any, ranks: Any, roots: Any, leaves: Any
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """For each rank, the leaf rows here that point at it, and the roots there."""
    if checked_integer(root_count, "root_count") < 0:
        raise CollectiveUsageError(f"root_count is {root_count}")
    ranks, roots = _indices(ranks, "ranks"), _indices(roots, "roots")
    leaves = np.arange(len(ranks)) if leaves is None else _indices(leaves, "leaves")
    if not len(ranks) == len(roots) == len(leaves):
        lengths = f"{len(ranks)}, {len(roots)} and {len(leaves)}"
        raise CollectiveUsageError(f"ranks, roots and leaves have the lengths {lengths}")
    if len(np.unique(leaves)) != len(leaves):
        raise CollectiveUsageError("leaves names a row twice, but a leaf has one root")
    if (ranks >= len(root_counts)).any():
        raise CollectiveUsageError(f"a leaf points at rank {ranks.max()} of {len(root_counts)}")
    # A rank whose own count is malformed reports that itself.
    limits = np.array([int(text) if text.isdigit() else 2**62 for text in root_counts])
    for leaf in np.flatnonzero(roots >= limits[ranks])[:1]:
        raise CollectiveUsageError(
            f"leaf {leaf} points at root {roots[leaf]} of rank {ranks[leaf]}, which owns "
            f"{limits[ranks[leaf]]}"
        )
    order = np.argsort(ranks, kind="stable")
    cuts = np.searchsorted(ranks[order], np.arange(1, len(root_counts)))
    return np.split(leaves[order], cuts), np.split(roots[order], cuts)


def _row_bytes(buffer: Buffer) -> int:
    return math.prod(buffer.shape[1:]) * buffer.itemsize


def _begin_on_host(
    channel: Channel, route: _Route, source: Buffer, target: Buffer, op: str | None
) -> Exchange:
    row_bytes = _row_bytes(source)
    staging = np.empty((route.staged_rows, row_bytes), np.uint8)

    def pack_and_send(transport: Transport) -> None:
        rows = source.as_bytes().reshape(source.shape[0], row_bytes)
        np.take(rows, route.packed, axis=0, out=staging[: len(route.packed)], mode="clip")
        transport.agree_and_run(route.ops(source, staging, staging.ctypes.data))

    def unpack() -> Handle:
        sending.wait()
        arrived = staging[route.first_arrival :]
        rows = target.as_bytes().reshape(target.shape[0], row_bytes)
        if op is None:
            rows[route.unpacked] = arrived
        elif arrived.size:
            values = target.as_values().reshape(len(rows), -1)
            wide = np.float32 if target.dtype in ("float16", "bfloat16") else values.dtype
            totals = values[route.targets].astype(wide)
            slots = np.searchsorted(route.targets, route.unpacked)
            _COMBINE[op].at(totals, slots, arrived.view(values.dtype).astype(wide, copy=False))
            values[route.targets] = totals
        return Handle()

    sending = channel.submit_on_host(pack_and_send)
    return Exchange(unpack)


def _begin_on_device(
    engine: DeviceEngine, route: _Route, source: Buffer, target: Buffer, op: str | None
) -> Exchange:
    lib, address, row_bytes = engine.lib, engine.address, _row_bytes(source)
    lib.load_kernels(address)
    packed = route.on_device(engine, "packed")
    table = route.on_device(engine, "unpacked" if op is None else "reduction_table")
    stream = engine.current_stream(source.tensor)
    staging = lib.allocate(address, route.staged_rows * row_bytes, stream)
    group = pack_group(route.ops(source, None, staging))
    try:
        lib.agree(address, group)
    except RankMismatchError:
        lib.release(address, staging, stream)
        raise
    lib.move_rows(
        address, staging, source.address, packed, len(route.packed), row_bytes, False, stream
    )
    if group:
        side = lib.side_stream(address)
        engine.order(stream, side)
        lib.submit_group(address, group, side)
    arrival = lib.mark(address, side if group else stream)

    def unpack() -> Handle:
        stream = engine.current_stream(target.tensor)
        lib.await_mark(address, stream, arrival)
        rows = address, target.address, staging + route.first_arrival * row_bytes, table
        if op is None:
            lib.move_rows(*rows, len(route.unpacked), row_bytes, True, stream)
        else:
            dtype, reduction = tvm_ffi.dtype(target.dtype), reduction_code(op)
            lib.reduce_rows(*rows, len(route.targets), row_bytes, dtype, reduction, stream)
        lib.release(address, staging, stream)
        return DeviceHandle(engine, lib.submit_nothing(address, stream), (source, target))

    return Exchange(unpack)
