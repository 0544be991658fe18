"""Looks a build up, and stores it. Whatever goes wrong with either only costs time."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from . import store
from .context import Context, digest
from .store import Uncacheable

T = TypeVar("T")
_MOST_VARIANTS = 8
_log = logging.getLogger("byoc.cache")


@contextmanager
def tolerating(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        is_expected = isinstance(error, Uncacheable | OSError)
        _log.debug("%s: %s", failure, error, exc_info=not is_expected)


class Slot:
    """The place for the builds of one `subject`, which differ only in what they assume of sizes.

    `what` names it in the log. Both functions may raise Uncacheable.
    """

    def __init__(
        self, what: str, subject: Callable[[], Any], context: Callable[[], Context]
    ) -> None:
        self._what, self._context_now = what, context
        self._context: Context | None = None
        if store.is_on():
            with tolerating(f"{what} is not cached"):
                self._context, self._subject = context(), digest(what, subject())

    @property
    def lasting(self) -> str | None:
        """Equal for builds under equal conditions; None if those cannot be told."""
        return None if self._context is None else self._context.lasting

    def _key(self, context: Context) -> str:
        return digest(self._subject, context.lasting, context.records)

    def read(self, opened: Callable[[Any], T]) -> T | None:
        """The first stored build at which `opened` does not raise."""
        if self._context is None:
            return None
        for data in store.read_record(self._key(self._context)):
            with tolerating(f"a stored build of {self._what} is not used"):
                found = opened(data)
                _log.debug("%s comes from the cache", self._what)
                return found
        _log.debug("%s is not in the cache", self._what)
        return None

    def write(self, data_of: Callable[[], T]) -> T | None:
        """Gives the data, if it was stored."""
        if self._context is None:
            return None
        with tolerating(f"{self._what} is not stored"):
            if (now := self._context_now()).lasting != self._context.lasting:
                raise Uncacheable("the tuning records, or what an entry reads, changed meanwhile")
            data, key = data_of(), self._key(now)
            others = [other for other in store.read_record(key) if other != data]
            store.write_record(key, [data, *others][:_MOST_VARIANTS])
            return data
        return None
