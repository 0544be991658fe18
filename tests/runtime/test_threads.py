"""Threads that share a channel, or a built library."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tvm
from tvm.relax import op
from tvm.runtime.vm import VirtualMachine

import byoc
from byoc import ccl
from byoc.runtime import Channel, default_channel, set_default_channel
from tests.support.devices import both_targets
from tests.support.graphs import module

THREADS = 8


def together(work):
    """What `work(number)` gives in threads that start at once and switch often."""
    start, interval = threading.Barrier(THREADS), sys.getswitchinterval()

    def run(number):
        start.wait(30)
        return work(number)

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(THREADS) as pool:
            return list(pool.map(run, range(THREADS)))
    finally:
        sys.setswitchinterval(interval)


def test_synchronize_covers_what_its_thread_submitted():
    def misses(_):
        source, target, missed = np.zeros(1), np.zeros(1), 0
        for _ in range(200):
            source += 1
            channel.all_reduce(source, target)
            channel.synchronize()
            missed += target[0] != source[0]
        return missed

    with Channel() as channel:
        assert together(misses) == [0] * THREADS


def test_threads_get_one_default_channel():
    for _ in range(20):
        set_default_channel(None)
        (channel,) = set(together(lambda _: default_channel()))
        channel.close()


@both_targets
def test_threads_share_a_library_through_a_virtual_machine_each(target):
    def layers(x, w):
        # Two regions, one of TVM's kernels between them, and a collective.
        return ccl.all_reduce(op.matmul(op.flip(op.matmul(x, w), axis=1), w))

    executable = byoc.compile(module(layers, ("n", 64), (64, 64)), target).jit()
    device = tvm.cpu() if target else tvm.cuda()
    w = np.eye(64, dtype="float16")

    def is_right(number):
        x = np.random.default_rng(number).integers(-9, 9, (3 + number % 2, 64)).astype("float16")
        tensors = [tvm.runtime.tensor(array, device) for array in (x, w)]
        main = VirtualMachine(executable, device)["main"]
        return all((main(*tensors).numpy() == x[:, ::-1]).all() for _ in range(20))

    with Channel() as channel:
        set_default_channel(channel)
        assert all(together(is_right))
