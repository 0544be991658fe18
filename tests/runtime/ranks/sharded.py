"""A decoder that `byoc.shard` has split, beside the whole one, on real ranks."""

import sys

import numpy as np
import pytest
import tvm
from tvm.runtime.vm import VirtualMachine

import byoc
from byoc.runtime import CollectiveUsageError, default_channel
from tests.runtime.ranks.harness import record
from tests.support import blocks
from tests.support.graphs import module
from tests.support.sharding import assert_close

channel = default_channel()
ON_DEVICE = sys.argv[1] == "device"
DEVICE = tvm.cuda(channel.connect()) if ON_DEVICE else tvm.cpu()


def built(mod):
    return byoc.compile(mod, None if ON_DEVICE else "cpu")


def tensors(arrays):
    return [tvm.runtime.tensor(array, DEVICE) for array in arrays]


def function(mod):
    main = VirtualMachine(built(mod), DEVICE)["main"]
    return lambda *arrays: [main(*tensors(arrays)).numpy()]


def own(mod, **options):
    return byoc.shard(mod, channel.rank, channel.count, **options)


def check_decoding():
    mod = blocks.decoding_step()
    sharded, whole = function(own(mod)), function(mod)
    for arguments in blocks.steps():
        assert_close(sharded(*arguments), whole(*arguments))


def check_scattered_norms():
    layers = blocks.Layers("float16")
    mod = module(layers.block, (1, 16, blocks.WIDTH))
    x = layers.array(1, 16, blocks.WIDTH)
    assert_close(function(own(mod, scatter_norms=True))(x), function(mod)(x), 1e-2)


def check_the_wrong_rank():
    first = function(byoc.shard(blocks.decoding_step("float16"), 0, channel.count))
    with pytest.raises(CollectiveUsageError, match=r"for rank 0 of \d runs as rank 1"):
        first(*blocks.steps()[0])


def check_a_step_as_one_graph():
    """Recording runs the first step, which writes the same row of the cache as its replay."""
    mod, given = blocks.decoding_step(), tensors(blocks.steps()[0])
    graph, whole = byoc.CudaGraph(built(own(mod)), *given), function(mod)
    for arguments in blocks.steps():
        for tensor, array in zip(given, arguments, strict=True):
            tensor.copyfrom(np.ascontiguousarray(array))
        assert_close([graph.replay().numpy()], whole(*arguments))


for check in (check_decoding, check_scattered_norms, check_the_wrong_rank):
    record(check)
if ON_DEVICE:
    record(check_a_step_as_one_graph)
