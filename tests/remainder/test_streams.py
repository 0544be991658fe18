"""Threads that share a library, each on a stream of its own."""

import bisect
import shutil
import subprocess
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import tvm
import tvm_ffi
from cuda.bindings import driver
from tvm import relax
from tvm.relax import op
from tvm.runtime.vm import VirtualMachine
from tvm.script import ir as I
from tvm.script import relax as R

import byoc
from byoc.codegen.gpu import checked, using_card
from byoc.codegen.toolchain import compilers
from byoc.remainder import streams
from tests.support.graphs import let, module
from tests.support.recording_card import calls, recorded, recorded_python

CALLER = Path(__file__).with_name("stream_caller.py").read_text()
WAYS = "threads steady per_thread stream_for_each_call dropped_machine captured cuda_graph"
OFFSETS = np.arange(64, dtype="float16")


def layers(x, w):
    """A region, kernels of TVM's, a constant, and tensors between them of fixed and open size."""
    fixed = let(op.cumsum(w, axis=0))
    return op.cumsum(x + op.sum(fixed, axis=0), axis=1) + relax.const(OFFSETS)


def model():
    return module(layers, ("n", 64), (64, 64))


def saved(folder):
    byoc.compile(model(), "sm_80").export_library(str(folder / "a.so"))
    return folder / "a.so", shutil.copy(folder / "a.so", folder / "b.so")


@pytest.fixture(scope="module")
def libraries(tmp_path_factory):
    return saved(tmp_path_factory.mktemp("streams"))


class Trace:
    """What the card saw of each way to call. A block goes by its first address."""

    def __init__(self, events):
        self.sizes = {event["address"]: event["bytes"] for event in calls(events, "allocate")}
        self._starts, self.ways, way = sorted(self.sizes), defaultdict(list), "inputs"
        for event in events:
            way = event["note"] if "starts" in event else way
            self.ways[way].append(event)
        self._inputs = {event["address"] for event in calls(self.ways["inputs"], "allocate")}
        self.constants = {event["words"][0] for event in calls(events, "copy")}

    def between(self, way, first, last):
        notes = [event.get("note") for event in self.ways[way]]
        return self.ways[way][notes.index(first) : notes.index(last)]

    def streams_of_blocks(self, events):
        """Of the blocks that kernels may write."""
        found = defaultdict(set)
        for launch in calls(events, "launch"):
            for word in launch["words"]:
                block = self._starts[bisect.bisect(self._starts, word) - 1]
                if 0 <= word - block < self.sizes[block]:
                    found[block].add(launch["stream"])
        return {b: seen for b, seen in found.items() if b not in self._inputs | self.constants}


def traced(libraries, ways, **settings):
    return Trace(recorded_python(CALLER, *libraries, *ways.split(), **settings))


def freed(events):
    return {event["address"] for event in calls(events, "free")}


@pytest.fixture(scope="module")
def trace(libraries):
    return traced(libraries, f"{WAYS} large idle_stream")


@pytest.mark.parametrize(("way", "count"), [("threads", 4), ("stream_for_each_call", 30)])
def test_no_block_serves_two_streams(trace, way, count):
    used = trace.streams_of_blocks(trace.ways[way]).values()
    assert len(set().union(*used)) == count
    assert {len(streams) for streams in used} == {1}


def test_with_tvms_pool_alone_blocks_would(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "served", lambda mod, *_: mod)
    plain = traced(saved(tmp_path), "stream_for_each_call")
    assert max(map(len, plain.streams_of_blocks(plain.ways["stream_for_each_call"]).values())) > 1


def test_results_that_are_kept_have_memory_of_their_own(trace):
    kept = [a for event in trace.ways["threads"] for a in event.get("addresses", ())]
    assert len(set(kept)) == len(kept) == 16


def test_threads_own_default_streams_share_a_handle_and_no_block(trace):
    first, second = (e["addresses"] for e in trace.ways["per_thread"] if "addresses" in e)
    assert not set(first) & set(second)


def test_a_warm_call_only_launches(trace):
    events = trace.between("steady", "warm", "done")
    assert {event["call"] for event in events if "call" in event} == {"launch"}


def test_the_blocks_of_destroyed_streams_do_not_pile_up(trace):
    events = trace.between("stream_for_each_call", "stream_for_each_call", "done")
    blocks = trace.streams_of_blocks(events)
    assert len(blocks.keys() - freed(events)) <= len(blocks) // 30 + 1


def test_the_blocks_of_an_idle_stream_are_freed(trace):
    earlier = trace.between("idle_stream", "idle_stream", "later")
    blocks = trace.streams_of_blocks(earlier).keys()
    assert blocks and not blocks & freed(earlier) and blocks <= freed(trace.ways["idle_stream"])


def test_constants_arrive_before_a_stream_reads_them_and_stay_until_it_has(trace):
    first = next(e for e in trace.between("dropped_machine", "made", "dropping") if "call" in e)
    assert first == {"call": "wait", "stream": 0}
    assert freed(trace.between("dropped_machine", "dropping", "done"))  # which waits for the card


@pytest.mark.parametrize("way", ["captured", "cuda_graph"])
def test_a_graph_has_its_blocks_to_itself_until_it_ends(trace, way):
    events = trace.between(way, way, "done")
    (end,) = calls(events, "graph ends")
    used = trace.streams_of_blocks(events)
    own = {block for block, streams in used.items() if end["stream"] in streams}
    assert own and all(len(used[block]) == 1 for block in own)
    assert not own & freed(events[: events.index(end)]) and own <= freed(events)


def test_calls_in_one_capture_share_blocks(trace):
    one_call = trace.streams_of_blocks(trace.between("captured", "captured", "capturing"))
    ten_calls = trace.streams_of_blocks(trace.between("captured", "capturing", "recorded"))
    assert len(ten_calls) == len(one_call) + 1  # the last result lives during the next call


def test_a_full_card_gets_back_what_other_streams_and_libraries_do_not_use(libraries, trace):
    needed = calls(trace.ways["inputs"] + trace.between("large", "large", "done"), "allocate")
    room = sum(event["bytes"] for event in needed if event["bytes"] > 1 << 20) + (1 << 20)
    events = traced(libraries, "full_card", CARD_BYTES=str(room)).ways["full_card"]
    assert len({launch["stream"] for launch in calls(events, "launch")}) == 4
    at, refusal = next(pair for pair in enumerate(events) if "why" in pair[1])
    assert "used_bytes" in refusal["why"] and refusal["addresses"]
    assert not freed(events[:at]).intersection(refusal["addresses"])


@I.ir_module
class Branching:
    @R.function
    def main(x: R.Tensor(("n", 8), "float32"), flag: R.Tensor((), "bool")):
        y = R.flip(R.flip(x, axis=0), axis=1)
        if flag:  # noqa: SIM108
            z = R.sum(R.exp(y), axis=0)
        else:
            z = R.max(y, axis=0)
        return z


def test_branches_take_their_memory_from_the_library_too():
    """A tensor in a branch may lie in a storage from outside it."""
    text = byoc.compile(Branching, "sm_80").as_text()
    assert "byoc_allocate_storage" in text and "byoc_allocate_tensor" in text
    assert "vm.builtin.alloc_storage" not in text and "vm.builtin.alloc_tensor" not in text


def test_from_cpp_results_and_errors_outlive_a_library_that_is_unloaded(libraries, tmp_path):
    ffi, runtime = Path(tvm_ffi.libinfo.find_libtvm_ffi()), Path(tvm.__path__[0], "lib")
    includes = [f"-I{compilers.ffi_include_dir()}", f"-I{compilers.find_nvcc().include_dir}"]
    source, program = Path(__file__).with_name("stream_caller.cc"), tmp_path / "caller"
    command = [compilers.find_cxx(), "-std=c++17", "-pthread", *includes, source, "-o", program]
    subprocess.run([*command, ffi, f"-Wl,-rpath,{ffi.parent}", "-ldl"], check=True)
    trace = Trace(recorded([program, runtime, libraries[0]], cards=(80, 75)))
    used = trace.streams_of_blocks(trace.ways["threads"]).values()
    assert len(set().union(*used)) == 6 and {len(streams) for streams in used} == {1}
    assert "cuda:1 is an sm_75 card" in "".join(e.get("why", "") for e in trace.ways["threads"])


@contextmanager
def own_stream():
    with using_card(0):
        flags = driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value
        stream = checked(driver.cuStreamCreate(flags))
        with tvm_ffi.use_raw_stream(tvm.cuda(), int(stream)):
            yield stream
        checked(driver.cuStreamSynchronize(stream))
        driver.cuStreamDestroy(stream)


def problem(seed, rows):
    """Whole numbers that fp16 holds exactly."""
    rng = np.random.default_rng(seed)
    x, w = rng.integers(-9, 10, (rows, 64)), np.zeros((64, 64), int)
    w[-1] = rng.integers(-9, 10, 64)
    tensors = [tvm.runtime.tensor(array.astype("float16"), tvm.cuda()) for array in (x, w)]
    return tensors, (x + w[-1]).cumsum(1) + OFFSETS


@pytest.mark.gpu
def test_threads_on_their_own_streams_get_right_values():
    executable, start = byoc.compile(model()).jit(), threading.Barrier(8)

    def check(number):
        tensors, wanted = problem(number, 20_000)
        start.wait(60)
        with own_stream():
            main = VirtualMachine(executable, tvm.cuda())["main"]
            results = [main(*tensors) for _ in range(40)][::8]
            del main
        for result in results:
            np.testing.assert_array_equal(result.numpy(), wanted)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(8)))


@pytest.mark.gpu
def test_a_callers_own_graph_is_right_beside_later_calls_on_its_stream():
    main = VirtualMachine(byoc.compile(model()), tvm.cuda())["main"]
    (first, wanted_first), (second, wanted_second) = problem(0, 300), problem(1, 300)
    with own_stream() as stream:
        main(*first)
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        checked(driver.cuStreamBeginCapture(stream, mode))
        replayed = main(*first)
        graph = checked(driver.cuStreamEndCapture(stream))
        executable = checked(driver.cuGraphInstantiate(graph, 0))
        driver.cuGraphDestroy(graph)
        later = [main(*second) for _ in range(3)]
        checked(driver.cuGraphLaunch(executable, stream))
        driver.cuGraphExecDestroy(executable)
        later.append(main(*second))
    np.testing.assert_array_equal(replayed.numpy(), wanted_first)
    for result in later:
        np.testing.assert_array_equal(result.numpy(), wanted_second)
