"""A group of ranks, which sends host tensors over MPI or gloo, and device tensors over NCCL."""

import atexit
import json
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import astuple
from typing import Any, Self

import tvm_ffi

from . import native
from .collectives import Collectives
from .command_buffer import CommandBuffer
from .device import DeviceEngine
from .environment import (
    Launch,
    Settings,
    checked_id,
    detect_launch,
    read_settings,
    require_blocking_nccl,
)
from .errors import CollectiveError, CollectiveUsageError
from .gloo import GlooTransport
from .handle import Handle
from .host import HostQueue
from .link import Link, agreed_link
from .mpi import MpiTransport, load_mpi
from .ops import checked_integer, make_op, require_own_transfers_paired
from .probes import CardProbe, HostProbe
from .store import Mailbox, launcher_store, load_torch_distributed, torch_sees_a_card
from .transport import Transport

_live_channels: list["Channel"] = []
_spent_ids: set[bytes] = set()
# What compiled modules use. None is the name of the default channel.
_named: dict[str | None, "Channel"] = {}
_opening_default = threading.Lock()
# The launchers whose ranks may be MPI's, and what helps where they are not.
_MPI_ADVICE = {
    "mpiexec": "use the launcher of the MPI library that mpi4py loads",
    "srun": "give srun --mpi=pmi2 for MPICH or --mpi=pmix for Open MPI, or set MASTER_ADDR and "
    "MASTER_PORT to the first rank's host and a free port",
}


class Channel(Collectives[Handle]):
    """Rank, count and id default to the launcher's; with no launcher there is one rank.

    Every rank must open its channels in the same order. `device` defaults to that of the first
    device tensor, and `timeout`, in seconds, to `$BYOC_COLLECTIVE_TIMEOUT`.
    """

    def __init__(
        self,
        rank: int | None = None,
        count: int | None = None,
        id: bytes | str | None = None,
        *,
        device: int | None = None,
        timeout: float | None = None,
    ) -> None:
        launch, settings, id = detect_launch(), read_settings(timeout), checked_id(id)
        count = launch.count if count is None else checked_integer(count, "count")
        if rank is None:
            rank = launch.rank if count > 1 else 0
        rank = checked_integer(rank, "rank")
        if not 0 <= rank < count:
            raise CollectiveUsageError(f"rank {rank} is not one of {count} ranks")
        transport, mailbox = None, None
        if count == 1:
            transport = Transport()
        elif (rank, count) == (launch.rank, launch.count):
            transport, mailbox = _join_launch(launch, settings, optional=id is not None)
        if not (transport or mailbox or id):
            raise CollectiveUsageError(
                f"rank {rank} of {count} has no way to find the others: launch with mpiexec, "
                "torchrun or srun, or give every rank the same id (or BYOC_CHANNEL_ID)"
            )
        self._open(rank, count, settings, device, transport, mailbox, id)

    def _open(
        self,
        rank: int,
        count: int,
        settings: Settings,
        device: int | None,
        transport: Transport | None = None,
        mailbox: Mailbox | None = None,
        id: bytes | None = None,
    ) -> Self:
        self.rank, self.count = rank, count
        local_rank = detect_launch().local_rank
        self.local_rank = rank if local_rank is None else local_rank
        self._device = None if device is None else checked_integer(device, "device")
        self._settings, self._transport, self._mailbox, self._id = settings, transport, mailbox, id
        threaded = transport.allows_threads if transport else mailbox is not None
        self._queue = HostQueue(settings.queue_depth, threaded)
        self._engine: DeviceEngine | None = None
        self._host_link: Link | None = None
        self._connecting = threading.Lock()
        self._closed = False
        _live_channels.append(self)
        return self

    @classmethod
    def from_mpi(
        cls, comm: Any, *, device: int | None = None, timeout: float | None = None
    ) -> Self:
        """The ranks of an mpi4py communicator, which stays free for other use."""
        if not isinstance(comm, load_mpi().Intracomm) or not comm:
            raise CollectiveUsageError(f"from_mpi takes an mpi4py intracommunicator, not {comm!r}")
        settings = read_settings(timeout)
        transport = MpiTransport(comm, settings.timeout)
        return cls.__new__(cls)._open(comm.Get_rank(), comm.Get_size(), settings, device, transport)

    @classmethod
    def from_torch(
        cls, group: Any = None, *, device: int | None = None, timeout: float | None = None
    ) -> Self:
        """The ranks of a torch.distributed group, by default the world."""
        dist, settings = load_torch_distributed(), read_settings(timeout)
        if not dist.is_initialized():
            raise CollectiveUsageError(
                "from_torch needs torch.distributed.init_process_group first"
            )
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise CollectiveUsageError(
                f"from_torch takes a group that holds this rank, not {group!r}"
            )
        rank, count = dist.get_rank(group), dist.get_world_size(group)
        if count == 1:
            return cls(0, 1, device=device, timeout=timeout)
        # Groups that one split made may have one name.
        store, name = (
            group.get_group_store(),
            f"{group.group_name}.{dist.get_global_rank(group, 0)}",
        )
        mailbox = Mailbox.open(store, name, rank, count, settings.timeout, group)
        return cls.__new__(cls)._open(rank, count, settings, device, mailbox=mailbox)

    def __repr__(self) -> str:
        return f"Channel(rank={self.rank}, count={self.count})"

    def collective(
        self,
        kind: str,
        send: Any = None,
        recv: Any = None,
        op: str | None = None,
        peer: int | None = None,
    ) -> Handle:
        if self._engine and (handle := self._engine.repeat((kind, op, peer), send, recv)):
            return handle
        checked = make_op(self.rank, self.count, kind, send, recv, op, peer)
        require_own_transfers_paired([checked], self.rank)
        if checked.buffer.device is not None:
            return self.device_engine(checked.buffer.device).run_new(checked)
        return self.submit_on_host(lambda transport: transport.agree_and_run([checked]))

    def record(self) -> CommandBuffer:
        """An empty command buffer on this channel."""
        return CommandBuffer(self)

    def split(self, color: int | None, key: int = 0) -> "Channel | None":
        """The channel of the ranks that give this color, ordered by key; None for no color."""
        color = None if color is None else checked_integer(color, "color")
        mine = json.dumps([color, checked_integer(key, "key"), self.rank]).encode()
        choices = [json.loads(reply) for reply in self._gather(mine)]
        members = [choice[2] for choice in sorted(c for c in choices if c[0] == color)]
        rank, count = members.index(self.rank), len(members)
        transport, mailbox, id = None, None, None
        if self._mailbox:
            mailbox = self._mailbox.subgroup(members[0], rank, count)
        elif self._transport:
            transport = self._transport.split(None if color is None else members[0], rank)
        else:
            leads = rank == 0 and color is not None
            id = self._gather(native.unique_id() if leads else b"")[members[0]]
        if color is None:
            return None
        if count == 1:
            transport = transport or Transport()
        child = Channel.__new__(Channel)
        child._open(rank, count, self._settings, self._device, transport, mailbox, id)
        child.local_rank = self.local_rank
        return child

    def connect(self, device: int | None = None) -> int:
        """Connect NCCL now, and return the card's index.

        Every rank must take part, which a first send or recv cannot ensure.
        """
        return self.device_engine(device).index

    def link(self, *, host: bool = False) -> Link | None:
        """How fast the ranks' cards, or their hosts, reach each other; None for one rank.

        Every rank takes part in the first call, and gets the same figures.
        """
        if self.count == 1:
            return None
        if not host:
            engine = self.device_engine()
            return engine.link or self.settle_link(engine.lib.side_stream(engine.address))

        def measure(transport: Transport) -> None:
            self._host_link = agreed_link(HostProbe(self.rank, self.count, transport))

        if self._host_link is None:
            self.submit_on_host(measure).wait()
        return self._host_link

    def synchronize(self) -> None:
        """Wait for everything that this rank has submitted."""
        self._queue.synchronize()
        if self._engine:
            self._engine.synchronize()

    def barrier(self) -> None:
        """Wait until every rank has finished what it submitted."""
        self.synchronize()
        self._gather(b"")

    def close(self) -> None:
        """Wait for the work in flight, then free everything. It also happens at exit."""
        if self._closed:
            return
        self._closed = True
        _live_channels.remove(self)
        for name in [name for name, channel in _named.items() if channel is self]:
            _give_name(name, None)
        try:
            self.synchronize()
        finally:
            self._queue.close()
            for part in (self._engine, self._transport):
                if part:
                    part.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # The rest serves command buffers, star forests and compiled modules.

    def settle_link(self, stream: int) -> Link | None:
        """Regions choose their chunks by it from now on, or by assumed figures if it is None."""
        engine = self.device_engine()
        may_measure = not engine.lib.is_capturing(engine.address, stream)
        link = agreed_link(CardProbe(self.rank, self.count, engine, stream), may_measure)
        engine.lib.set_link(engine.address, *(astuple(link) if link else (0.0, 0.0)))
        engine.link = link
        return link

    def _require_open(self) -> None:
        if self._closed:
            raise CollectiveUsageError("the channel is closed")

    def submit_on_host(self, job: Callable[[Transport], None]) -> Handle:
        self._require_open()
        transport = self._transport or self._connect_gloo()
        return self._queue.submit(lambda: job(transport))

    def _connect_gloo(self) -> Transport:
        """Not before it is needed, since the ranks of a job on GPUs may have no way to."""
        if self._mailbox is None:
            raise CollectiveUsageError(
                "host tensors travel over MPI or gloo, and these ranks share neither: launch with "
                "mpiexec or torchrun, or pass device tensors"
            )
        with self._connecting:
            if self._transport is None:
                store, timeout = self._mailbox.private_store(), self._settings.timeout
                self._transport = GlooTransport(store, self.rank, self.count, timeout)
            return self._transport

    def device_engine(self, device: int | None = None) -> DeviceEngine:
        self._require_open()
        with self._connecting:
            if device is not None and self._device not in (None, device):
                raise CollectiveUsageError(
                    f"this channel is on cuda:{self._device}, not cuda:{device}"
                )
            if self._engine is None:
                self._engine = self._new_engine(device)
            return self._engine

    def _new_engine(self, device: int | None) -> DeviceEngine:
        require_blocking_nccl()
        library = native.library_with_nccl()
        if self._device is None:
            self._device = self.local_rank % library.device_count() if device is None else device
        return DeviceEngine(self._device, self.rank, self.count, self._take_id(), self._settings)

    def _take_id(self) -> bytes:
        if self._id is None:
            return self._gather(b"" if self.rank else native.unique_id())[0]
        if self._id in _spent_ids:
            raise CollectiveUsageError(
                "an id connects one channel only; split that channel instead"
            )
        _spent_ids.add(self._id)
        return self._id

    def exchange(self, messages: list[bytes]) -> list[bytes]:
        """Send message i to rank i, and return what each rank sent here. It blocks."""
        if self._transport is None and (self._mailbox is None or torch_sees_a_card()):
            return self.device_engine().exchange(messages)
        replies: list[bytes] = []
        self.submit_on_host(lambda transport: replies.extend(transport.exchange(messages))).wait()
        return replies

    def _gather(self, message: bytes) -> list[bytes]:
        self._require_open()
        if self._mailbox:
            return self._mailbox.gather(message)
        return self.exchange([message] * self.count)


def _join_launch(
    launch: Launch, settings: Settings, optional: bool
) -> tuple[Transport | None, Mailbox | None]:
    """Reach the launcher's other ranks. Without MPI, an id makes that `optional`."""
    has_store = bool(os.environ.get("MASTER_ADDR"))
    if launch.launcher in _MPI_ADVICE:
        try:
            world = load_mpi().COMM_WORLD
            if (world.Get_rank(), world.Get_size()) != (launch.rank, launch.count):
                raise CollectiveError(
                    f"{launch.launcher} made this rank {launch.rank} of {launch.count}, but MPI "
                    f"sees rank {world.Get_rank()} of {world.Get_size()}; "
                    + _MPI_ADVICE[launch.launcher]
                )
        except CollectiveError:
            if not (optional or has_store):
                raise
        else:
            return MpiTransport(world, settings.timeout), None
    if optional or not has_store:
        return None, None
    store = launcher_store(launch.rank, launch.count, settings.timeout)
    return None, Mailbox.open(store, "launcher", launch.rank, launch.count, settings.timeout)


def default_channel() -> Channel:
    """The channel that compiled modules use: `Channel()`, unless another was set."""
    with _opening_default:
        if None not in _named:
            _named[None] = Channel()
        return _named[None]


def named_channel(name: str | None) -> Channel:
    """The channel of the collectives that were built with this name."""
    if name is None:
        return default_channel()
    if name not in _named:
        raise CollectiveUsageError(
            f"no open channel is named {name!r}; give one that name with byoc.runtime.set_channel"
        )
    return _named[name]


def _give_name(name: str | None, channel: Channel | None) -> None:
    if channel is not None and not isinstance(channel, Channel):
        raise CollectiveUsageError(
            f"the {name or 'default'} channel must be a Channel, not {channel!r}"
        )
    earlier = _named.pop(name, None)
    if channel:
        _named[name] = channel
    if earlier and earlier._engine:
        earlier._engine.lib.forget_channels()


def set_default_channel(channel: Channel | None) -> None:
    """Make compiled modules use `channel`; None goes back to the launcher's ranks."""
    _give_name(None, channel)


def set_channel(name: str, channel: Channel | None) -> None:
    """Make the collectives that were built with this name use `channel`; None frees the name."""
    if not isinstance(name, str) or not name:
        raise CollectiveUsageError(f"a channel's name is a string that is not empty, not {name!r}")
    _give_name(name, channel)


@tvm_ffi.register_global_func("byoc.runtime.connect")
def _connect(device: int, name: str | None = None) -> int:
    return named_channel(name).device_engine(device).address


@tvm_ffi.register_global_func("byoc.runtime.settle_link")
def _settle_link(stream: int, name: str | None = None) -> int:
    return int(named_channel(name).settle_link(stream) is not None)


@atexit.register
def _close_all() -> None:
    for channel in _live_channels[::-1]:
        try:
            channel.close()
        except Exception as error:  # a recorded kernel may have raised anything
            print(f"byoc: work on {channel} did not finish: {error}", file=sys.stderr)
