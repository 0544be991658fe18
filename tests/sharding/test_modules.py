"""What `shard` refuses, and what a rank's library refuses."""

import json

import pytest
import tvm
from tvm.relax import op

import byoc
from byoc import ccl
from byoc.runtime import CollectiveUsageError, RankMismatchError
from tests.support.blocks import WIDTH, Layers
from tests.support.graphs import module
from tests.support.sharding import Ranks, Sharded, whole

X = Layers().array(3, WIDTH)


def mlp(skipped=0):
    """Each number gives other weights."""
    layers = Layers()
    layers.array(1 + skipped)
    return module(layers.mlp, ("rows", WIDTH), dtype="float32")


@pytest.mark.parametrize(
    ("rank", "count", "cause"),
    [
        (2, 2, "not one of 2"),
        (-1, 2, "not one of"),
        (0, 0, "1 to 4096"),
        (0, 10**9, "1 to 4096"),
        (0, 2.0, "integers"),
    ],
)
def test_bad_ranks(rank, count, cause):
    with pytest.raises(byoc.ByocError, match=cause):
        byoc.shard(mlp(), rank, count)


def test_a_module_is_sharded_only_once():
    with pytest.raises(byoc.ByocError, match="already rank 1's of 2"):
        byoc.shard(byoc.shard(mlp(), 1, 2), 0, 2)
    with pytest.raises(byoc.ByocError, match=r"main is already sharded: .* ccl.allreduce"):
        byoc.shard(module(ccl.all_reduce, (4,)), 0, 2)


def test_the_argument_is_left_alone_and_the_report_outlasts_a_file(tmp_path):
    mod = mlp()
    before = tvm.ir.save_json(mod)
    (tmp_path / "own.json").write_text(tvm.ir.save_json(byoc.shard(mod, 1, 2)))
    assert tvm.ir.save_json(mod) == before
    tvm.ir.assert_structural_equal(byoc.shard(mod, 0, 1), mod)
    sharding = json.loads(byoc.explain(tmp_path / "own.json").to_json())["sharding"]
    assert [(row["kind"], row["bytes"]) for row in sharding["collectives"]] == [
        ("all_reduce", "rows*128")
    ]


def test_a_module_with_nothing_to_split_needs_no_other_rank():
    own = byoc.shard(module(op.negative, (3, WIDTH), dtype="float32"), 1, 2)
    assert whole(own)(X)[0].tolist() == (-X).tolist()


def test_a_library_in_the_wrong_place_raises_on_every_rank():
    first, second = Sharded(mlp(), 2).runners
    other = whole(byoc.shard(mlp(1), 1, 2))
    for runners, error, cause in [
        ([first, first], CollectiveUsageError, "for rank 0 of 2 runs as rank 1 of 2"),
        ([second, first], CollectiveUsageError, "for rank 1 of 2 runs as rank 0 of 2"),
        ([first, second, second], CollectiveUsageError, "of 2 runs as rank 0 of 3"),
        ([first, other], RankMismatchError, "different models"),
    ]:
        ranks = Ranks(runners)
        for future in (*ranks.each(lambda run: run(X)), *ranks.each(lambda run: run(X))):
            with pytest.raises(error, match=cause):
                future.result()
    with pytest.raises(CollectiveUsageError, match="of 2 runs as rank 0 of 1"):
        first(X)
