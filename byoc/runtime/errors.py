"""The runtime's errors, registered by name so that native code can raise them too."""

from collections.abc import Sequence

import tvm_ffi

from byoc.codegen.collective.errors import CollectiveError, CollectiveUsageError

_MOST_NAMED = 8


class RankMismatchError(CollectiveError):
    """The ranks asked for different things."""


class CollectiveTimeoutError(CollectiveError, TimeoutError):
    """Another rank did not take part in time. The channel cannot be used again."""


for _error in (CollectiveError, CollectiveUsageError, RankMismatchError, CollectiveTimeoutError):
    tvm_ffi.register_error(_error.__name__, _error)


def who(ranks: Sequence[int]) -> str:
    return " or ".join(f"rank {rank}" for rank in ranks[:_MOST_NAMED]) or "another rank"


def timed_out(
    rank: int, seconds: float, what: str, silent: Sequence[int] = ()
) -> CollectiveTimeoutError:
    return CollectiveTimeoutError(
        f"rank {rank} waited {seconds:g} s for {what}. {who(silent).capitalize()} is dead, absent "
        "or running something else; if it is only slow, raise BYOC_COLLECTIVE_TIMEOUT"
    )


def disagreement(rank: int, call: str, other: int, others: str) -> RankMismatchError:
    return RankMismatchError(
        f"ranks disagree: rank {rank} runs {call}, but rank {other} runs {others}"
    )
