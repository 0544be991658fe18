"""What a rank's library calls first: a check that the ranks are those it was built for."""

import weakref
from typing import Any

import tvm

from .. import runtime

FUNCTION = "byoc.sharding.expect_ranks"
_passed: weakref.WeakKeyDictionary[Any, set[tuple[int, ...]]] = weakref.WeakKeyDictionary()


def expect_ranks(rank: int, count: int, model: int, mark: Any) -> None:
    """`mark` has the same three numbers on the library's device. The first call compares it with
    the other ranks', so that all of them raise."""
    channel = runtime.default_channel()
    if (rank, count, model) in _passed.setdefault(channel, set()):
        return
    marks = tvm.runtime.empty((channel.count, 3), "int64", mark.device)
    channel.all_gather(mark, marks).wait()
    for place, (own_rank, own_count, own_model) in enumerate(marks.numpy().tolist()):
        if (own_rank, own_count) != (place, channel.count):
            raise runtime.CollectiveUsageError(
                f"the library for rank {own_rank} of {own_count} runs as rank {place} of "
                f"{channel.count}"
            )
        if own_model != model:
            raise runtime.RankMismatchError(
                f"ranks {channel.rank} and {place} run shards of different models, or of one that "
                "was sharded in two ways"
            )
    _passed[channel].add((rank, count, model))
