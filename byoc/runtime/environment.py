"""What the environment says: this process's place in the job, and the runtime's limits."""

import os
from dataclasses import dataclass

from .errors import CollectiveUsageError

ID_BYTES = 128
_LONGEST_TIMEOUT = 1e9  # Seconds; more would overflow a clock that counts nanoseconds.

# Innermost launcher first: torchrun may run under mpiexec, and either of them under srun.
_LAUNCHERS = (
    ("byoc", "BYOC_RANK", "BYOC_COUNT", "BYOC_LOCAL_RANK"),
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("mpiexec", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("mpiexec", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    # A batch script has SLURM_NTASKS too, though it is one process; only a step has this one.
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


def _integer(name: str, default: int, least: int) -> int:
    text = os.environ.get(name)
    if not text:
        return default
    if not text.isdecimal() or int(text) < least:
        raise CollectiveUsageError(f"{name} must be an integer of {least} or more, not {text!r}")
    return int(text)


@dataclass(frozen=True)
class Launch:
    launcher: str | None
    rank: int
    count: int
    local_rank: int | None


def detect_launch() -> Launch:
    if ("BYOC_RANK" in os.environ) != ("BYOC_COUNT" in os.environ):
        raise CollectiveUsageError("set both BYOC_RANK and BYOC_COUNT, or neither")
    for launcher, rank, count, local in _LAUNCHERS:
        if os.environ.get(rank) and os.environ.get(count):
            local_rank = _integer(local, _integer("SLURM_LOCALID", -1, 0), 0)
            return Launch(
                launcher,
                _integer(rank, 0, 0),
                _integer(count, 1, 1),
                local_rank if local_rank >= 0 else None,
            )
    return Launch(None, 0, 1, None)


def checked_id(given: object) -> bytes | None:
    """The id that was given, as bytes or hex digits, or else the one in BYOC_CHANNEL_ID."""
    source = "the id"
    if given is None:
        given, source = os.environ.get("BYOC_CHANNEL_ID") or None, "BYOC_CHANNEL_ID"
    if given is None:
        return None
    advice = "make one with byoc.runtime.unique_id()"
    if isinstance(given, str):
        try:
            given = bytes.fromhex(given)
        except ValueError:
            raise CollectiveUsageError(f"{source} is not in hex digits; {advice}.hex()") from None
    if not isinstance(given, bytes | bytearray):
        raise CollectiveUsageError(f"{source} must be bytes, not {type(given).__name__}; {advice}")
    if len(given) != ID_BYTES:
        raise CollectiveUsageError(f"{source} has {len(given)} bytes, not {ID_BYTES}; {advice}")
    if not any(given):
        raise CollectiveUsageError(f"{source} is all zeros; {advice}")
    return bytes(given)


def require_blocking_nccl() -> None:
    """The variable overrides what a communicator asks for, and calls would then return early."""
    if os.environ.get("NCCL_COMM_BLOCKING") == "0":
        raise CollectiveUsageError(
            "NCCL_COMM_BLOCKING=0 makes every NCCL communicator non-blocking, and a channel "
            "needs a blocking one; unset it"
        )


@dataclass(frozen=True)
class Settings:
    timeout: float
    queue_depth: int
    streams: int
    events: int
    staging_bytes: int


def read_settings(timeout: float | None = None) -> Settings:
    name = "BYOC_COLLECTIVE_TIMEOUT" if timeout is None else "timeout"
    given = (os.environ.get(name) or 600) if timeout is None else timeout
    try:
        seconds = float(given)
    except (TypeError, ValueError):
        seconds = 0
    if not seconds > 0:
        raise CollectiveUsageError(f"{name} must be a positive number of seconds, not {given!r}")
    return Settings(
        timeout=min(seconds, _LONGEST_TIMEOUT),
        queue_depth=_integer("BYOC_QUEUE_DEPTH", 256, 1),
        streams=_integer("BYOC_STREAMS", 2, 1),
        events=_integer("BYOC_EVENTS", 64, 0),
        staging_bytes=_integer("BYOC_STAGING_BYTES", 256 << 20, 0),
    )
