"""Compiled code on named channels, and the link: card_channels.py simulated|torch."""

import contextlib
import ctypes
import os
import sys
import time
from unittest import mock

import numpy as np
import pytest
import tvm_ffi
from cards import CARDS, load_region
from harness import FOLDER, LAUNCH, assert_same, record

from byoc.codegen import families
from byoc.codegen.collective.spec import Collective, GroupSpec, Member
from byoc.codegen.expr.sizes import Size
from byoc.codegen.spec import Tensor
from byoc.codegen.toolchain import compilers
from byoc.runtime import (
    Channel,
    CollectiveUsageError,
    link,
    probes,
    set_channel,
    set_default_channel,
    unique_id,
)

card, RANK, NAME = CARDS[sys.argv[1]](), LAUNCH.rank, 'größe "a"\\n??/'
link.SIZES = (1 << 10, 1 << 16)


def tensor(value):
    return card.put(np.full(8, value, np.float32))


def open_world():
    if RANK == 0:
        (FOLDER / "partial").write_bytes(unique_id())
        (FOLDER / "partial").rename(FOLDER / "id")
    while not (FOLDER / "id").exists():
        time.sleep(0.02)
    return Channel(id=(FOLDER / "id").read_bytes(), timeout=120)


def region_on(name):
    tensors = tuple(Tensor("float32", (Size(8),), argument) for argument in (0, 1))
    spec = GroupSpec(tensors, 2, (Member(Collective("all_reduce", "sum", channel=name), 0, 1),))
    source = families.generate({"total": spec}, families.Settings("sm_80")).host_source()
    return tvm_ffi.load_module(str(compilers.host_job(source, shared=True).run()))


def check_a_region_finds_its_channel_by_name():
    region, result = region_on(NAME), tensor(0)
    for left_out, totals in ((2, [3, 3, 3]), (0, [1, 5, 5])):
        with pytest.raises(CollectiveUsageError, match="no open channel is named"):
            region.total(tensor(1), result)
        with WORLD.split(left_out == RANK) as part:
            set_channel(NAME, part)
            region.total(mine := tensor(RANK + 1), result)
            assert_same(card.get(result), card.get(tensor(totals[RANK])))
            assert_same(card.get(card.compiled(mine)()), card.get(tensor(6)))


def check_code_of_the_first_version_still_runs():
    load_region().first_version_all_reduce(values := tensor(RANK + 1))
    assert_same(card.get(values), card.get(tensor(6)))


@contextlib.contextmanager
def capturing():
    driver, stream, graph = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
    assert driver.cuStreamCreate(ctypes.byref(stream), 1) == 0
    assert driver.cuStreamBeginCapture_v2(stream, 0) == 0
    yield stream.value
    assert driver.cuStreamEndCapture(stream, ctypes.byref(graph)) == 0
    driver.cuGraphDestroy(graph)


def check_the_link_is_measured_once_and_never_in_a_capture():
    def bandwidth(stream=0):
        found = load_region().bandwidth(values, stream)
        assert len(set(WORLD.exchange([repr(found).encode()] * LAUNCH.count))) == 1
        return found

    def on_a_new_channel():
        set_channel("measured", channel := WORLD.split(0))
        channel.connect()
        return channel

    values, measure = tensor(1), probes.CardProbe.all_reduce
    with (
        mock.patch.dict(os.environ, BYOC_CACHE_DIR=str(FOLDER / f"cache{RANK}")),
        mock.patch.object(probes.CardProbe, "all_reduce", autospec=True) as calls,
    ):
        calls.side_effect = measure
        with on_a_new_channel():
            with capturing() if RANK == 1 else contextlib.nullcontext(0) as stream:
                assert bandwidth(stream) == 0
            assert bandwidth() == 0 and not calls.called
        with on_a_new_channel() as channel:
            measured, count = bandwidth(), calls.call_count
            assert count and 0 < measured == bandwidth() == channel.link().bandwidth
        # Only the first rank has kept it.
        with on_a_new_channel(), capturing() as stream:
            assert bandwidth(stream) == measured
        assert calls.call_count == count


tensor(0)
set_default_channel(WORLD := open_world())
for name, check in list(globals().items()):
    if name.startswith("check_"):
        record(check)
