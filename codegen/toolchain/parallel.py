"""Runs compiler jobs side by side, as many as the cores and the free memory allow."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from threading import get_ident
from typing import TypeVar

import psutil
from tqdm import tqdm

from ..errors import ToolchainError
from .compilers import Job
from .process import stop_commands_of

Result = TypeVar("Result")
_BYTES_PER_JOB = 1 << 30


def _free_memory() -> int:
    free = psutil.virtual_memory().available
    try:
        # In a container the machine's free memory is not ours to use.
        group = Path("/sys/fs/cgroup")
        limit, used = (int((group / f"memory.{name}").read_text()) for name in ("max", "current"))
        counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        # Cached files count as used, but give way.
        return min(free, limit - used + int(counts.get("inactive_file", 0)))
    except (OSError, ValueError):
        return free


def worker_count() -> int:
    return max(1, min(len(os.sched_getaffinity(0)), _free_memory() // _BYTES_PER_JOB))


def side_by_side(tasks: Sequence[Callable[[], Result]]) -> list[Result]:
    """The first exception ends the other tasks' compilers."""
    if not tasks:
        return []
    threads: list[int] = []
    pool = ThreadPoolExecutor(worker_count(), initializer=lambda: threads.append(get_ident()))
    try:
        running = [pool.submit(task) for task in tasks]
        done = as_completed(running)
        for future in tqdm(done, "compiling", len(running), unit="file", leave=False, disable=None):
            future.result()
        return [future.result() for future in running]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        stop_commands_of(threads)
        pool.shutdown()


def _run_all(jobs: Sequence[Job], run: Callable[[Job], Result]) -> list[Path | Result]:
    distinct = {job.key: job for job in jobs}
    results: dict[str, Path | Result] = {
        key: path for key, job in distinct.items() if (path := job.cached())
    }
    missing = {key: partial(run, job) for key, job in distinct.items() if key not in results}
    results.update(zip(missing, side_by_side(list(missing.values())), strict=True))
    return [results[job.key] for job in jobs]


def run_jobs(jobs: Sequence[Job]) -> list[Path]:
    """Each job's result. The first failure ends the other jobs."""
    return _run_all(jobs, Job.run)


def try_jobs(jobs: Sequence[Job]) -> list[Path | ToolchainError]:
    """Each job's result, or its failure."""

    def attempt(job: Job) -> Path | ToolchainError:
        try:
            return job.run()
        except ToolchainError as error:
            return error

    return _run_all(jobs, attempt)
