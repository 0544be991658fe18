"""Set-up messages through torch.distributed's key-value store, for ranks that share no MPI."""

import functools
import itertools
import time
import uuid
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

from .errors import CollectiveError, timed_out

# A name may come back with other members, so each group counts for itself.
_opened_by_group: WeakKeyDictionary[Any, Iterator[int]] = WeakKeyDictionary()
_opened_by_launcher: Iterator[int] = itertools.count()


def load_torch_distributed() -> Any:
    try:
        import torch.distributed
    except ImportError as error:
        raise CollectiveError(
            "ranks launched this way find each other through PyTorch, which is not installed; "
            "install it, launch with mpiexec, or set BYOC_CHANNEL_ID"
        ) from error
    return torch.distributed


def torch_sees_a_card() -> bool:
    import torch

    return torch.cuda.is_available()


@functools.cache
def launcher_store(rank: int, count: int, timeout: float) -> Any:
    """The store at MASTER_ADDR and MASTER_PORT."""
    dist = load_torch_distributed()
    if dist.is_initialized():
        return dist.group.WORLD.get_group_store()
    try:
        return next(dist.rendezvous("env://", rank, count, timeout=timedelta(seconds=timeout)))[0]
    except (RuntimeError, ValueError) as error:
        raise CollectiveError(f"rank {rank} cannot reach the other ranks: {error}") from error


class Mailbox:
    """A store outlives a restart of the job, and no variable says which attempt this is: each node
    counts its own restarts. So the ranks first agree on a prefix that no attempt has used.
    """

    def __init__(self, store: Any, name: str, rank: int, count: int, timeout: float) -> None:
        self._store, self._name = store, name
        self._rank, self._count, self._timeout = rank, count, timeout
        self._prefix: str | None = None
        self._round = 0

    @classmethod
    def open(
        cls, store: Any, name: str, rank: int, count: int, timeout: float, group: Any = None
    ) -> "Mailbox":
        """The ranks of `group`, or else the launcher's, open their mailboxes in the same order."""
        opened = _opened_by_launcher
        if group is not None:
            opened = _opened_by_group.setdefault(group, itertools.count())
        return cls(store, f"byoc/{name}/{next(opened)}", rank, count, timeout)

    def subgroup(self, color: int, rank: int, count: int) -> "Mailbox":
        name = f"{self._prefix}/split{self._round}.{color}"
        return Mailbox(self._store, name, rank, count, self._timeout)

    def gather(self, message: bytes) -> list[bytes]:
        try:
            self._prefix = (
                self._prefix or (self._ask_for_prefix if self._rank else self._offer_prefix)()
            )
            self._round += 1
            keys = [f"{self._prefix}/{self._round}/{rank}" for rank in range(self._count)]
            self._store.set(keys[self._rank], b"." + message)
            return [reply[1:] for reply in self._read(keys)]
        except RuntimeError as error:
            raise self._timed_out() from error

    def private_store(self) -> Any:
        """Once every rank has asked, a part of the store that only they use."""
        self.gather(b"")
        return load_torch_distributed().PrefixStore(f"{self._prefix}/{self._round}.", self._store)

    def _read(self, keys: list[str]) -> list[bytes]:
        """Rank i writes key i."""
        try:
            self._store.wait(keys, timedelta(seconds=self._timeout))
        except RuntimeError as error:
            silent = [rank for rank, key in enumerate(keys) if not self._store.check([key])]
            raise self._timed_out(silent) from error
        return [bytes(self._store.get(key)) for key in keys]

    def _timed_out(self, silent: Sequence[int] = ()) -> CollectiveError:
        return timed_out(self._rank, self._timeout, "a set-up exchange", silent)

    def _ask_for_prefix(self) -> str:
        reply_to = f"byoc/{uuid.uuid4()}"
        self._store.set(f"{self._name}/{self._rank}", reply_to)
        prefix = self._read([reply_to])[0].decode()
        self._store.set(f"{prefix}/joined/{self._rank}", "yes")
        return prefix

    def _offer_prefix(self) -> str:
        """A request may be a dead rank's, so each is answered until its rank has joined."""
        store, prefix = self._store, f"byoc/{uuid.uuid4()}"
        missing, deadline = list(range(1, self._count)), time.monotonic() + self._timeout
        while missing := [rank for rank in missing if not store.check([f"{prefix}/joined/{rank}"])]:
            if time.monotonic() > deadline:
                raise self._timed_out(missing)
            for request in (f"{self._name}/{rank}" for rank in missing):
                if store.check([request]):
                    store.set(store.get(request).decode(), prefix)
            time.sleep(0.005)
        return prefix
