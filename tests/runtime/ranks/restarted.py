"""A worker of torchrun whose first attempt ends with the death of one rank."""

import os
import time

from harness import FOLDER, record

from byoc.runtime import Channel

tried = FOLDER / f"tried by {os.getppid()}"


def check_the_second_attempt_connects():
    # Another key than in the first attempt, whose messages are still in the store.
    mirrored = channel.split(0, key=-channel.rank)
    assert mirrored.rank == 1 - channel.rank
    mirrored.barrier()
    print(f"restart count {os.environ['TORCHELASTIC_RESTART_COUNT']}", flush=True)


channel = Channel(timeout=30)
if tried.exists():
    record(check_the_second_attempt_connects)
else:
    tried.touch()
    channel.split(0, key=channel.rank).barrier()
    if channel.rank == 1:
        os._exit(1)
    time.sleep(120)  # Its agent ends it, and counts no restart.
