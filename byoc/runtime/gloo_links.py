"""Bytes from one rank to another over PyTorch's gloo, and the cause when they do not arrive."""

import time
from collections.abc import Iterable
from datetime import timedelta
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .errors import CollectiveError, CollectiveTimeoutError, timed_out
from .store import load_torch_distributed

_WORD_BYTES = 512
_WORD_SECONDS = 2.0  # For the last word of a rank that is known to be leaving.
_CLOSED = "closed"
_ERRORS = {kind.__name__: kind for kind in (CollectiveError, CollectiveTimeoutError)}
_UNUSED_TAG = 1 << 20


class Transfer(NamedTuple):
    peer: int
    work: Any  # None if the connection was already broken


def _start(call: Any, array: np.ndarray, peer: int, tag: int) -> Transfer:
    import torch

    try:
        return Transfer(peer, call([torch.from_numpy(array.view(np.uint8))], peer, tag))
    except RuntimeError:
        return Transfer(peer, None)


def _ends_by(transfer: Transfer, deadline: float) -> bool:
    """A wait that times out makes gloo break all of its group's connections."""
    if transfer.work is None:
        return False
    try:
        # Gloo counts whole milliseconds, and takes none to mean no limit.
        transfer.work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0) + 0.002))
    except RuntimeError:
        return False
    return True


class GlooLinks:
    """A rank that leaves says why, on connections of their own. So one that is gone without a word
    has died, and the others name it, not those that only failed because of it.
    """

    def __init__(self, store: Any, rank: int, count: int, timeout: float) -> None:
        self._rank, self._timeout = rank, timeout
        self._failure: CollectiveError | None = None
        dist, limit = load_torch_distributed(), timedelta(seconds=timeout)
        try:
            self._data, self._words = (
                dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, count, limit)
                for name in ("data", "words")
            )
        except RuntimeError as error:
            raise CollectiveError(
                f"rank {rank} cannot reach the others over gloo (see GLOO_SOCKET_IFNAME): {error}"
            ) from error
        self._heard = {p: np.zeros(_WORD_BYTES, np.uint8) for p in range(count) if p != rank}
        self._hearing = {p: _start(self._words.recv, to, p, 0) for p, to in self._heard.items()}

    def send(self, array: np.ndarray, peer: int, tag: int) -> list[Transfer]:
        return self._started("send", array, peer, tag)

    def recv(self, array: np.ndarray, peer: int, tag: int) -> list[Transfer]:
        return self._started("recv", array, peer, tag)

    def _started(self, direction: str, array: np.ndarray, peer: int, tag: int) -> list[Transfer]:
        if self._failure:
            raise self._failure
        return [_start(getattr(self._data, direction), array, peer, tag)] if array.size else []

    def complete(self, what: object, transfers: Iterable[Transfer]) -> None:
        deadline = time.monotonic() + self._timeout
        for transfer in transfers:
            if _ends_by(transfer, deadline):
                continue
            if time.monotonic() >= deadline:
                self._fail(timed_out(self._rank, self._timeout, str(what), [transfer.peer]))
            self._fail(self._why_gone(transfer.peer, what))

    def _why_gone(self, peer: int, what: object) -> CollectiveError:
        _ends_by(self._hearing.pop(peer), time.monotonic() + _WORD_SECONDS)
        kind, _, cause = bytes(self._heard[peer]).decode(errors="replace").partition(":")
        if kind in _ERRORS:
            return _ERRORS[kind](cause.rstrip())
        fate = "closed its channel" if kind == _CLOSED else "died"
        return CollectiveError(f"rank {self._rank} waits for {what}, but rank {peer} has {fate}")

    def _say(self, word: str) -> None:
        text = np.frombuffer(bytearray(word.encode().ljust(_WORD_BYTES)[:_WORD_BYTES]), np.uint8)
        deadline = time.monotonic() + _WORD_SECONDS
        for transfer in [_start(self._words.send, text, peer, 0) for peer in self._heard]:
            _ends_by(transfer, deadline)

    def _fail(self, error: CollectiveError) -> NoReturn:
        self._failure = error
        self._say(f"{type(error).__name__}:{error}")
        # Breaking the connections wakes the ranks that wait for this one.
        for peer in self._heard:
            _ends_by(_start(self._data.recv, np.zeros(1), peer, _UNUSED_TAG), 0)
        raise error

    def close(self) -> None:
        if not self._failure:
            self._say(f"{_CLOSED}:")
            # Gloo resets a connection that it closes, and drops what has not arrived by then.
            deadline = time.monotonic() + _WORD_SECONDS
            for transfer in self._hearing.values():
                _ends_by(transfer, deadline)
        self._hearing.clear()
        del self._data, self._words
