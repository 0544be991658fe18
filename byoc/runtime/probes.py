"""The all-reduces by which a link is measured: on a card, and on the host."""

import os
import socket
from dataclasses import dataclass

import numpy as np

from .buffers import Buffer
from .device import DeviceEngine, DeviceHandle, pack_group
from .ops import Op, make_op
from .transport import Transport

# These change how NCCL reports or starts, but not how fast it is.
_UNRELATED = ("NCCL_DEBUG", "NCCL_COMM_ID")


@dataclass
class CardProbe:
    rank: int
    count: int
    engine: DeviceEngine
    stream: int

    def place(self) -> str:
        names = (n for n in os.environ if n.startswith("NCCL_") and not n.startswith(_UNRELATED))
        card = bytes(self.engine.lib.card_identity(self.engine.address)).hex()
        return " ".join([card, *sorted(f"{name}={os.environ[name]}" for name in names)])

    def exchange(self, messages: list[bytes]) -> list[bytes]:
        return self.engine.exchange(messages)

    def all_reduce(self, size: int, calls: int) -> None:
        lib, address, count = self.engine.lib, self.engine.address, size // 4
        memory = lib.allocate(address, size, self.stream)
        values = Buffer(None, memory, (count,), "float32", 4, self.engine.index)
        packed = pack_group([Op("all_reduce", "sum", None, count, values, values)])
        lib.agree(address, packed)
        tickets = [lib.submit_group(address, packed, self.stream) for _ in range(calls)]
        DeviceHandle(self.engine, tickets[-1]).wait()
        lib.release(address, memory, self.stream)


@dataclass
class HostProbe:
    rank: int
    count: int
    transport: Transport

    def place(self) -> str:
        return f"{socket.gethostname()} {type(self.transport).__name__}"

    def exchange(self, messages: list[bytes]) -> list[bytes]:
        return self.transport.exchange(messages)

    def all_reduce(self, size: int, calls: int) -> None:
        values = np.zeros(size // 4, np.float32)
        op = make_op(self.rank, self.count, "all_reduce", values, values, "sum", None)
        for _ in range(calls):
            self.transport.agree_and_run([op])
