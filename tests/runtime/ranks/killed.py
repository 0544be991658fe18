"""Three ranks, of which the last is killed: killed.py between_calls|within_a_call SECONDS.

Between calls, the first waits for the second alone, and so hears of the death only from that one.
"""

import os
import signal
import sys

import numpy as np

from byoc.runtime import Channel, CollectiveError


def die():
    os.kill(os.getpid(), signal.SIGKILL)


channel, tensor = Channel(timeout=float(sys.argv[2])), np.ones(1 << 16)
channel.all_reduce(tensor).wait()
try:
    if sys.argv[1] == "within_a_call":
        # By then the ranks have compared the call.
        channel.record().kernel(die if channel.rank == 2 else int).all_reduce(
            tensor
        ).submit().wait()
    elif channel.rank == 2:
        die()
    else:
        channel.recv(tensor, channel.rank + 1).wait()
except CollectiveError as error:
    print(f"rank {channel.rank} ends: {error}", flush=True)
    sys.exit(1)
