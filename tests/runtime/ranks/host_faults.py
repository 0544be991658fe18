"""Two ranks under mpiexec, of which the second stops taking part."""

import time

import numpy as np
import pytest
from harness import record

from byoc.runtime import Channel, CollectiveTimeoutError


def check_an_absent_rank(channel):
    tensor = np.ones(4096, np.float32)
    handle = channel.all_reduce(tensor)
    assert not handle.done()
    cause = r"waited 2 s for all_reduce\(sum\) of 4096 float32. Rank 1 is dead, absent"
    with pytest.raises(CollectiveTimeoutError, match=cause):
        handle.wait()
    with pytest.raises(CollectiveTimeoutError):
        channel.broadcast(tensor).wait()


Channel().barrier()
channel = Channel(timeout=2)
if channel.rank == 0:
    record(check_an_absent_rank, channel)
else:
    time.sleep(600)  # The first rank's exit ends the job.
