"""Ranks with torchrun's environment and no MPI: torch_launch.py host|device."""

import sys

import numpy as np
import pytest
import torch.distributed as dist
from harness import FOLDER, LAUNCH, MEMORIES, assert_same, record

from byoc.runtime import Channel, CollectiveTimeoutError


def exercise(channel):
    assert (channel.rank, channel.count) == (LAUNCH.rank, 2)
    mirrored = channel.split(5, key=-channel.rank)
    assert (mirrored.rank, mirrored.count) == (1 - channel.rank, 2)
    mirrored.barrier()
    ranks = np.array([channel.rank])
    mirrored.broadcast(ranks).wait()
    assert_same(ranks, [1])
    if memory.on_device:
        tensor = memory.put([channel.rank])
        mirrored.broadcast(tensor).wait()
        assert_same(memory.get(tensor), [1])


def check_from_the_environment():
    exercise(Channel())


def check_from_a_group():
    dist.init_process_group("gloo", f"file://{FOLDER}/store", rank=LAUNCH.rank, world_size=2)
    exercise(Channel.from_torch())
    exercise(Channel.from_torch(dist.new_group([0, 1])))


def check_an_absent_rank():
    dist.barrier()  # The time-out also covers the opening.
    channel = Channel.from_torch(timeout=2)
    if channel.rank == 0:
        with pytest.raises(CollectiveTimeoutError, match="Rank 1 is dead, absent"):
            channel.barrier()
    dist.barrier()


memory = MEMORIES[sys.argv[1]]()
for check in (check_from_the_environment, check_from_a_group, check_an_absent_rank):
    record(check)
dist.destroy_process_group()
