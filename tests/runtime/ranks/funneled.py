"""Ranks whose MPI may be called from the main thread alone."""

from concurrent.futures import ThreadPoolExecutor

import mpi4py
import numpy as np
import pytest
from harness import record

from byoc.runtime import Channel, CollectiveUsageError


def check_other_threads_are_refused(channel):
    tensor = np.ones(4, np.float32)
    with ThreadPoolExecutor(1) as pool:
        for call in (Channel, lambda: channel.all_reduce(tensor).wait()):
            with pytest.raises(CollectiveUsageError, match="main thread alone"):
                pool.submit(call).result()
    channel.all_reduce(tensor).wait()
    assert (tensor == channel.count).all()


mpi4py.rc.thread_level = "funneled"
record(check_other_threads_are_refused, Channel())
