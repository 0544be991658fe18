"""Ways to call a library on streams, for test_streams.py. It runs on the recording card.

Its arguments are two copies of the library, and the names of the ways.
"""

import ctypes
import gc
import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

GLOBAL_CAPTURE, PER_THREAD = 0, 2
card, driver = tvm.cuda(), ctypes.CDLL("libcuda.so.1")
library, other_library = map(tvm.runtime.load_module, sys.argv[1:3])
w = tvm.runtime.empty((64, 64), "float16", card)
inputs = {rows: tvm.runtime.empty((rows, 64), "float16", card) for rows in (40, 300, 1 << 15)}


def note(text, **values):
    os.write(1, (json.dumps({"note": text, **values}) + "\n").encode())


@contextmanager
def new_stream():
    stream = ctypes.c_void_p()
    driver.cuStreamCreate(ctypes.byref(stream), 1)
    with tvm_ffi.use_raw_stream(card, stream.value):
        yield stream
    driver.cuStreamDestroy_v2(stream)


def caller(of=library):
    main = VirtualMachine(of, card)["main"]
    return lambda rows=40: main(inputs[rows], w)


def threads():
    def work(number):
        call, kept = caller(), []
        with new_stream() if number else tvm_ffi.use_raw_stream(card, 0):
            start.wait(30)
            for step in range(20):
                result = call(300 if step % 2 else 40)
                kept += [result] * (step % 5 == 0)
            start.wait(30)
        note("kept", addresses=[result.data_ptr() for result in kept])

    start = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def steady():
    call = caller()
    with new_stream():
        for step in range(30):
            if step == 2:
                note("warm")
            call()
        note("done")


def per_thread():
    def work(_):
        call = caller()
        with tvm_ffi.use_raw_stream(card, PER_THREAD):
            start.wait(30)
            note("kept", addresses=[call().data_ptr() for _ in range(3)])
            start.wait(30)

    start = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))


def stream_for_each_call():
    call = caller()
    for _ in range(30):
        with new_stream():
            result = call()
        del result  # after its stream
    note("done")


def dropped_machine():
    with new_stream():
        call = caller()
        note("made")
        call()
        note("dropping")
        del call
        note("done")


def captured():
    """The strictest mode, in which the card refuses an allocation that is not relaxed."""
    call, graph = caller(), ctypes.c_void_p()
    with new_stream() as stream:
        call()
        note("capturing")
        driver.cuStreamBeginCapture_v2(stream, GLOBAL_CAPTURE)
        for _ in range(10):
            call()
        driver.cuStreamEndCapture(stream, ctypes.byref(graph))
        note("recorded")
        call(), call(300)
        driver.cuGraphDestroy(graph)
        call()
        note("done")


def cuda_graph():
    from byoc.runtime.cuda_graph import CudaGraph

    call, graph = caller(), CudaGraph(library, inputs[40], w)
    call(), graph.replay()
    del graph
    gc.collect()
    call()
    note("done")


def large():
    with new_stream():
        caller()(1 << 15)
    note("done")


def full_card():
    """The card has room for one of these calls, and each stream stays."""
    with new_stream():
        caller()(1 << 15)
        with new_stream():
            caller(other_library)(1 << 15)
            with tvm_ffi.use_raw_stream(card, 0):
                caller()(1 << 15)
            with new_stream():
                call, kept = caller(), []
                try:
                    kept.extend(call(1 << 15) for _ in range(20))
                except RuntimeError as error:
                    note("refused", why=str(error), addresses=[r.data_ptr() for r in kept])


def idle_stream():
    with new_stream():
        caller()()
        with new_stream():
            time.sleep(5.1)
            note("later")
            caller()()


for name in sys.argv[3:]:
    note(name, starts=True)
    globals()[name]()
