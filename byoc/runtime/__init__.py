"""Collectives over NCCL, MPI and gloo, command buffers and star forests. Needs no compiler."""

from .channel import Channel, default_channel, named_channel, set_channel, set_default_channel
from .command_buffer import CommandBuffer
from .errors import (
    CollectiveError,
    CollectiveTimeoutError,
    CollectiveUsageError,
    RankMismatchError,
)
from .handle import Handle
from .link import Link
from .native import INCLUDE_DIR, unique_id
from .star_forest import Exchange, StarForest

__all__ = [
    "INCLUDE_DIR",
    "Channel",
    "CollectiveError",
    "CollectiveTimeoutError",
    "CollectiveUsageError",
    "CommandBuffer",
    "Exchange",
    "Handle",
    "Link",
    "RankMismatchError",
    "StarForest",
    "default_channel",
    "named_channel",
    "set_channel",
    "set_default_channel",
    "unique_id",
]
