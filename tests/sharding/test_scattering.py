"""The residual add and the norm on each rank's own rows."""

import pytest
from tvm.relax import op

import byoc
from byoc.sharding.report import Sharding
from tests.support.blocks import WIDTH, Layers
from tests.support.graphs import let, module
from tests.support.sharding import Sharded, assert_close, whole


def norm_first(x):
    layers = Layers()
    return layers.norm(layers.block(layers.block(x)))


def norm_last(x):
    """With its norms spelled out, and biases."""
    layers = Layers()
    for half in (layers.attention, layers.mlp):
        x = let(x + half(x))
        centred = let(x - op.mean(x, -1, True))
        x = let(centred * op.rsqrt(op.mean(op.square(centred), -1, True)) + layers.weight(WIDTH))
    return x


@pytest.mark.parametrize(
    ("body", "batch", "count", "sums"),
    [(norm_first, 1, 2, 4), (norm_first, 4, 2, 4), (norm_last, 2, 4, 2)],
)
def test_the_residual_stays_scattered_from_layer_to_layer(body, batch, count, sums):
    mod = module(body, (batch, 6, WIDTH), dtype="float32")
    ranks, x = Sharded(mod, count, scatter_norms=True), Layers().array(batch, 6, WIDTH)
    assert_close(ranks(x), whole(mod)(x))
    assert ranks.kinds == ["reduce_scatter", "all_gather"] * sums
    joined = [name for name in ranks.regions[0] if name.startswith("nccl.")]
    expected = ["nccl.matmul_reduce_scatter", "nccl.all_gather_matmul"] * sums
    assert joined == [*expected[:-1], "nccl.all_gather"]


def test_each_rank_takes_the_norm_of_its_own_rows():
    mod = module(norm_first, (1, 6, WIDTH), dtype="float32")
    regions = byoc.explain(byoc.shard(mod, 1, 2, scatter_norms=True)).regions
    norms = [row for row in regions if row.pattern == "cutlass.rms_norm"]
    assert ["add" in row.operators for row in norms] == [False, *[True] * 4]
    assert [row.problem.split()[1] for row in norms] == ["6", *["3"] * 4]


@pytest.mark.parametrize(
    ("rows", "wish", "reason"),
    [
        (1 << 17, None, "its own rows"),
        (1 << 17, False, ""),
        (1 << 10, None, "it would not pay"),
        ("length", True, "an open size"),
        (7, True, "do not go evenly"),
    ],
)
def test_every_rank_makes_the_same_choice(rows, wish, reason):
    mod = module(norm_first, (1, rows, WIDTH), dtype="float32")
    first, second = (Sharding.of(byoc.shard(mod, r, 2, scatter_norms=wish)) for r in range(2))
    assert first.collectives == second.collectives
    assert reason in first.collectives[0].reason
    assert (first.collectives[0].kind == "reduce_scatter") == ("own" in reason)


def test_a_sum_that_is_put_off_is_not_cut_into_rows_before_it_is_made():
    def body(x):
        layers = Layers()
        gate = layers.norm(let(x + layers.gated(x)))
        return op.sum(layers.gated(x) * gate, -1)

    mod = module(body, (1, 6, WIDTH), dtype="float32")
    ranks, x = Sharded(mod, 2, scatter_norms=True), Layers().array(1, 6, WIDTH)
    assert_close(ranks(x), whole(mod)(x))
    assert ranks.kinds == ["reduce_scatter", "all_gather", "all_reduce"]
