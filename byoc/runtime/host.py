"""The host's counterpart of a stream: one thread that runs submissions in order."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from .handle import Handle


@dataclass
class _Streak:
    """Submissions that may build on each other, so that one failure cancels the rest."""

    error: Exception | None = None
    reported: bool = False


class HostHandle(Handle):
    __slots__ = ("_future", "_streak")

    def __init__(self, future: Future[None], streak: _Streak) -> None:
        self._future = future
        self._streak = streak

    def wait(self) -> None:
        if error := self._future.exception():
            self._streak.reported = True
            raise error

    def done(self) -> bool:
        if finished := self._future.done():
            self.wait()
        return finished


class HostQueue:
    def __init__(self, depth: int, threaded: bool) -> None:
        self._executor = ThreadPoolExecutor(1, "byoc-host") if threaded else None
        self._room = threading.Semaphore(depth)
        self._submitting = threading.Lock()
        self._inside = threading.local()
        self._streak = _Streak()
        self._newest = Handle()

    def submit(self, job: Callable[[], None]) -> Handle:
        if getattr(self._inside, "job", False):
            # A recorded kernel that runs a collective would otherwise wait for itself.
            job()
            return Handle()
        with self._submitting:
            if self._streak.reported:
                self._streak = _Streak()
            self._room.acquire()
            future: Future[None] = Future()
            if self._executor:
                self._executor.submit(self._run, job, future, self._streak)
            else:
                self._run(job, future, self._streak)
            self._newest = HostHandle(future, self._streak)
            return self._newest

    def _run(self, job: Callable[[], None], future: Future[None], streak: _Streak) -> None:
        self._inside.job = True
        try:
            if streak.error:
                raise streak.error
            job()
            future.set_result(None)
        except Exception as error:
            streak.error = error
            future.set_exception(error)
        except BaseException as interrupt:
            future.set_exception(interrupt)
            raise
        finally:
            self._inside.job = False
            self._room.release()

    def synchronize(self) -> None:
        if not self._streak.reported and not getattr(self._inside, "job", False):
            self._newest.wait()

    def close(self) -> None:
        if self._executor:
            self._executor.shutdown()
