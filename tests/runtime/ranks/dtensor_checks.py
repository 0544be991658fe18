"""Sharded PyTorch models against whole ones: dtensor_checks.py host|device [CHECK...]"""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from harness import FOLDER, LAUNCH, MEMORIES, record
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import byoc
from byoc.patterns import get_patterns_with_prefix
from tests.support.pytorch import Function, assert_same, compiled, randn

DEVICE = "cuda" if MEMORIES[sys.argv[1]]().on_device else "cpu"
RANK, COUNT = LAUNCH.rank, LAUNCH.count


def start(store, rank=RANK):
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{FOLDER}/{store}", rank=rank, world_size=COUNT)


def report(model, *inputs):
    """The collective regions in order, and the operators that are left to PyTorch."""
    found = byoc.explain(model, inputs=inputs)
    names = [row.pattern for row in found.regions if row.pattern.startswith("nccl.")]
    return [name.removeprefix("nccl.") for name in names], found


def assert_regions(model, inputs, wanted):
    names, found = report(model, *inputs)
    assert (names, found.in_pytorch) == (wanted, []), found
    return found


def of_each_rank(*shape):
    return randn(COUNT, *shape, device=DEVICE)


class Block(nn.Module):
    """With `mixes`, the rows between its two products do not keep to themselves."""

    def __init__(self, mixes=False):
        super().__init__()
        self.mixes, self.norm = mixes, nn.LayerNorm(16)
        self.gate, self.up, self.down = nn.Linear(16, 32), nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        y = self.norm(x)
        y = self.gather(y) if hasattr(self, "gather") else y
        hidden = nn.functional.silu(self.gate(y)) * self.up(y)
        return x + self.down(hidden.cumsum(1) if self.mixes else hidden)


def blocks(mesh, sequence=False, mixes=False):
    whole = Block(mixes).to(DEVICE)
    sharded, columns = copy.deepcopy(whole), ColwiseParallel()
    plan = {"gate": columns, "up": columns, "down": RowwiseParallel()}
    if sequence:
        plan |= {"norm": SequenceParallel(), "down": RowwiseParallel(output_layouts=Shard(1))}
        sharded.gather = lambda y: y.redistribute(placements=[Replicate()])
    return whole, parallelize_module(sharded, mesh, plan)


@torch.no_grad()
def check_columns_and_rows():
    whole, sharded = blocks(MESH)
    fast, x = compiled(sharded), randn(3, 5, 16, device=DEVICE)
    assert_regions(fast, [x], ["matmul_all_reduce"])
    assert_same(fast(x), whole(x))


@torch.no_grad()
def check_sequence_parallelism():
    for mixes, dynamic, lines in ((False, True, 3), (True, False, 3), (True, False, 1)):
        torch._dynamo.reset()
        whole, sharded = blocks(MESH, sequence=True, mixes=mixes)
        fast = compiled(sharded, dynamic)
        for length in (5, 7)[: 1 + dynamic]:
            x = randn(lines, length * COUNT, 16, device=DEVICE)
            mine = x.chunk(COUNT, 1)[RANK].clone()
            assert_same(fast(mine), whole(x).chunk(COUNT, 1)[RANK])
        found = assert_regions(fast, [mine], ["all_gather_matmul", "matmul_reduce_scatter"])
        if not mixes:  # The norm, the two products and the residual: no row is moved.
            assert len(found.regions) == 4, found


def check_gradients():
    whole, sharded = blocks(MESH, sequence=True)
    x = randn(3, 4 * COUNT, 16, device=DEVICE).requires_grad_()
    mine, fast = x.detach().chunk(COUNT, 1)[RANK].clone().requires_grad_(), compiled(sharded)
    whole(x).square().sum().backward()
    fast(mine).square().sum().backward()
    assert_same(mine.grad, x.grad.chunk(COUNT, 1)[RANK])
    for ours, wanted in zip(sharded.parameters(), whole.parameters(), strict=True):
        assert_same(ours.grad.full_tensor(), wanted.grad)
    assert len(report(fast, mine)[0]) == 2


@torch.no_grad()
def check_direct_calls():
    def calls(x, w, counter):
        product = x @ w
        dist.all_reduce(product)
        whole, piece = x.new_empty(COUNT * len(x), 8), x.new_empty(len(x) // COUNT, 8)
        dist.all_gather_into_tensor(whole, product * x)
        dist.reduce_scatter_tensor(piece, x * whole[0], dist.ReduceOp.MAX)
        dist.all_reduce(counter, dist.ReduceOp.PRODUCT)
        return product, piece

    x, w = of_each_rank(2 * COUNT, 8)[RANK], of_each_rank(8, 8)[RANK]
    counters = [torch.tensor([RANK + 2], device=DEVICE) for _ in range(3)]
    wanted = calls(x, w, counters[0])
    exported = byoc.from_torch(Function(calls), (x, w, counters[0].clone()))
    for fast, counter in zip((compiled(calls), exported), counters[1:], strict=True):
        assert_same(fast(x, w, counter), wanted)
        assert_same(counter, counters[0])
        names, found = report(fast, x, w, counter)
        assert names[0] == "matmul_all_reduce" and not found.in_pytorch, found


@torch.no_grad()
def check_functional_calls():
    name = dist.group.WORLD.group_name

    def calls(x):
        both = functional.all_reduce_coalesced([x, x.T.int()], "min", name)
        root = functional.broadcast(both[0].T + x.T, COUNT - 1, name)
        resharded = torch.ops._dtensor.shard_dim_alltoall(root * x.T, 1, 0, name)
        return both[1] + 0, resharded, functional.all_gather_tensor(resharded.sum(), 0, name)

    x = of_each_rank(3, 2 * COUNT)
    found = (fast := compiled(calls))(x[RANK])
    scaled = (x.amin(0) + x[-1]).T * x.mT
    resharded = torch.cat([*scaled], 1).chunk(COUNT)
    sums = torch.stack([piece.sum() for piece in resharded])
    assert_same(list(map(torch.clone, found)), [x.mT.int().amin(0), resharded[RANK], sums])
    assert_regions(fast, [x[RANK]], ["group", "broadcast", "all_to_all", "all_gather"])


@torch.no_grad()
def check_a_constant_and_an_unused_result_still_take_part():
    def calls(x):
        ranks = torch.ones(2, device=DEVICE) * (RANK + 1)
        dist.all_reduce(ranks)
        total = x[:2] * ranks
        dist.all_reduce(total)
        return total if RANK == 0 else x + 1

    x = of_each_rank(4)
    for _ in range(2):
        wanted = x.sum(0)[:2] * sum(range(COUNT + 1)) if RANK == 0 else x[RANK] + 1
        assert_same(compiled(calls)(x[RANK]), wanted)


@torch.no_grad()
def check_what_stays_in_pytorch():
    def calls(x):
        dist.all_reduce(y := x * 2)
        # Only the first rank's pieces are equal.
        sizes = [1 + (RANK == peer != 0) for peer in range(COUNT)]
        dist.all_to_all_single(z := y.new_empty(sum(sizes)), x[: sum(sizes)], sizes, sizes)
        dist.all_reduce(flags := x > 1, dist.ReduceOp.MAX)
        return y, z, flags

    x = of_each_rank(COUNT + 1)[RANK]
    assert_same((fast := compiled(calls))(x), calls(x))
    names, found = report(fast, x)
    assert names == ["all_reduce"]
    assert {row.reason for row in found.in_pytorch} == {
        "one rank cannot tell whether all ranks' pieces are equal",
        "all_reduce cannot reduce bool",
    }
    torch._dynamo.reset()
    fast = compiled(calls, patterns=get_patterns_with_prefix("cutlass."))
    assert_same((calls if RANK else fast)(x), calls(x))


@torch.no_grad()
def check_a_collective_between_segments_meets_a_region():
    from unittest import mock

    from byoc.frontends.torch.support import Support

    def calls(x):
        x = functional.all_reduce(x, "avg", name) * x
        x = functional.all_gather_tensor(x, 0, name) * (RANK + 1)
        x = functional.reduce_scatter_tensor(x, "sum", 0, name) + 1
        x = torch.ops._dtensor.shard_dim_alltoall(x, 0, 1, name)
        return functional.broadcast(x, 1, name) + x

    def refusing(support, node):
        is_refused = RANK == 0 and "byoc_ccl" in str(node.target)
        return "it is refused" if is_refused else objection(support, node)

    name, x, objection = dist.group.WORLD.group_name, of_each_rank(2, COUNT), Support.objection
    pieces = (x.mean(0) * x * sum(range(COUNT + 1)) + 1).flatten(0, 1).chunk(COUNT, 1)
    with mock.patch.object(Support, "objection", refusing):
        assert_same((fast := compiled(calls))(x[RANK]), pieces[1] + pieces[RANK])
    names, found = report(fast, x[RANK])
    assert (len(names), len(found.in_pytorch)) == ((5, 0) if RANK else (0, 5)), found


@torch.no_grad()
def check_subgroups():
    mesh = init_device_mesh(DEVICE, (2, COUNT // 2), mesh_dim_names=("data", "tensor"))
    whole, sharded = blocks(mesh["tensor"])

    def mean_over_the_batch(x):
        dist.all_reduce(total := sharded(x), group=mesh.get_group("data"))
        return total / 2

    x = randn(2, 5, 16, device=DEVICE)
    fast, mine = compiled(mean_over_the_batch), x[mesh.get_local_rank("data")]
    assert_same(fast(mine), whole(x).mean(0))
    names, found = report(fast, mine)
    channels = {row.problem.rpartition(" on ")[2] for row in found.regions if "nccl" in row.pattern}
    assert len(channels) == len(names) == 1 + (COUNT > 2), found


@torch.no_grad()
def check_on_gpu_a_step_replays_as_one_graph():
    whole, sharded = blocks(MESH)
    fast = compiled(nn.Sequential(sharded, sharded), cuda_graph=True)
    with pytest.MonkeyPatch.context() as patch:
        replays, replay = [], torch.cuda.CUDAGraph.replay
        patch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: replays.append(g) or replay(g))
        for step in range(6):
            x = randn(2, 1, 16, device=DEVICE) * step
            assert_same(fast(x), whole(whole(x)))
    assert len(replays) == 4 and len(set(replays)) == 1


@torch.no_grad()
def check_a_name_that_comes_to_mean_another_group():
    name, x = dist.group.WORLD.group_name, torch.tensor([RANK], device=DEVICE)
    fast = compiled(lambda x: functional.all_gather_tensor(x, 0, name) + 1)
    assert fast(x).tolist() == list(range(1, COUNT + 1))
    dist.destroy_process_group()
    start("second store", COUNT - 1 - RANK)
    assert dist.group.WORLD.group_name == name
    assert fast(x).tolist() == list(range(COUNT, 0, -1))


start("store")
MESH = init_device_mesh(DEVICE, (COUNT,))
for name, check in list(globals().items()):
    is_wanted = name in sys.argv[2:] or (len(sys.argv) == 2 and name.startswith("check_"))
    if is_wanted and (DEVICE == "cuda" or "on_gpu" not in name):
        torch._dynamo.reset()
        torch.manual_seed(0)
        record(check)
dist.destroy_process_group()
