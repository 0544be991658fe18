"""Python's side of one NCCL communicator; the work is in csrc/."""

import contextlib
import struct
import sys
from collections.abc import Iterator
from typing import Any

import tvm_ffi

from byoc.codegen.collective.reductions import REDUCTIONS

from . import native
from .environment import Settings
from .errors import CollectiveUsageError
from .handle import Handle
from .link import Link
from .ops import KINDS, Op

_OP = struct.Struct("=iiiBBHqQQii")  # Op in byoc/collective.h
_EVERYTHING = -1
_CAPTURED = 0
_SIGNAL_SECONDS = 0.2  # A wait returns to Python this often, so that Ctrl-C works.


def reduction_code(reduction: str | None) -> int:
    return (None, *REDUCTIONS).index(reduction)


def _pack_op(op: Op, starts_group: bool) -> bytes:
    dtype = tvm_ffi.dtype(op.buffer.dtype)
    return _OP.pack(
        KINDS.index(op.kind),
        reduction_code(op.reduction),
        -1 if op.peer is None else op.peer,
        dtype.type_code,
        dtype.bits,
        dtype.lanes,
        op.count,
        op.send.address if op.send else 0,
        op.recv.address if op.recv else 0,
        starts_group,
        op.stage_send,
    )


def pack_group(group: list[Op]) -> bytes:
    return b"".join(_pack_op(op, at == 0) for at, op in enumerate(group))


def raw_stream(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if isinstance(stream, int) and stream >= 0:
        return stream
    raise CollectiveUsageError(f"a stream is an address or has __cuda_stream__, unlike {stream!r}")


def active_torch() -> Any:
    """PyTorch, if this process already uses it on a GPU."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and torch.cuda.is_initialized() else None


class DeviceHandle(Handle):
    __slots__ = ("_engine", "_held", "_ticket")

    def __init__(self, engine: "DeviceEngine", ticket: int, held: object = None) -> None:
        self._engine = engine
        self._ticket = ticket
        self._held = held

    def wait(self) -> None:
        while not self._finished_within(_SIGNAL_SECONDS):
            pass

    def done(self) -> bool:
        return self._finished_within(0.0)

    def _finished_within(self, seconds: float) -> bool:
        if self._ticket == _CAPTURED:
            raise CollectiveUsageError("this work was captured in a graph; wait for the graph")
        return self._engine.lib.wait_for(self._engine.address, self._ticket, seconds)


class DeviceEngine:
    def __init__(self, index: int, rank: int, count: int, id: bytes, settings: Settings) -> None:
        self.index = index
        self.lib = native.library_with_nccl()
        self.address: int = self.lib.connect_engine(
            index,
            rank,
            count,
            id,
            settings.timeout,
            settings.queue_depth,
            settings.streams,
            settings.events,
            settings.staging_bytes,
        )
        self.link: Link | None = None
        self._repeat = self.lib.repeat
        self._calls: dict[tuple[Any, ...], int] = {}

    def repeat(self, call: tuple[Any, ...], send: Any, recv: Any) -> Handle | None:
        """Launch a call like an earlier one on the current stream, or return None."""
        try:
            ticket = self._repeat(self.address, self._calls[call], send, recv is send or recv)
        except (KeyError, TypeError, BufferError):
            return None  # Validation names what is wrong, if anything is.
        return DeviceHandle(self, ticket) if ticket >= 0 else None

    def run_new(self, op: Op) -> Handle:
        packed = pack_group([op])
        self.lib.agree(self.address, packed)
        call = self._calls.setdefault((op.kind, op.reduction, op.peer), len(self._calls))
        send, recv = (buffer.tensor if buffer else None for buffer in (op.send, op.recv))
        self.lib.remember(self.address, call, send, recv, packed)
        stream = self.current_stream(op.buffer.tensor)
        return DeviceHandle(self, self.lib.submit_group(self.address, packed, stream))

    def current_stream(self, tensor: Any) -> int:
        """PyTorch's current stream for one of its tensors, and TVM's for any other."""
        return self.lib.current_stream(self.index, tensor)

    @contextlib.contextmanager
    def using_stream(self, stream: int) -> Iterator[None]:
        """Make `stream` current for TVM-FFI functions and for PyTorch."""
        with contextlib.ExitStack() as contexts:
            contexts.enter_context(
                tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", self.index), stream)
            )
            if torch := active_torch():
                cuda = torch.cuda
                wrapped = (
                    cuda.ExternalStream(stream, self.index)
                    if stream
                    else cuda.default_stream(self.index)
                )
                contexts.enter_context(cuda.stream(wrapped))
            yield

    def order(self, first: int, then: int) -> None:
        self.lib.await_mark(self.address, then, self.lib.mark(self.address, first))

    def exchange(self, messages: list[bytes]) -> list[bytes]:
        return [bytes(reply) for reply in self.lib.exchange(self.address, messages)]

    def synchronize(self) -> None:
        DeviceHandle(self, _EVERYTHING).wait()

    def close(self) -> None:
        self.lib.close_engine(self.address)
