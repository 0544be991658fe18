"""A module with `annotate_sharding` is sharded as it says, or refused."""

import pytest
from tvm import relax
from tvm.relax import distributed, op
from tvm.script import ir as I
from tvm.script import relax as R

import byoc
from tests.support.blocks import HEAD, WIDTH, Layers
from tests.support.graphs import let, module
from tests.support.sharding import Sharded, assert_close, whole

SUM, GATHER = "all_reduce", "all_gather"


def annotated(x, placement, shape=(2,), devices=(0, 1)):
    mesh = distributed.DeviceMesh(shape, list(devices))
    return let(
        op.distributed.annotate_sharding(x, mesh, distributed.Placement.from_text(placement))
    )


def mlp(said, rows=6, **mesh):
    """`said` has a placement for some of its values."""

    def at(name, value):
        return annotated(value, said[name], **mesh) if name in said else let(value)

    def body(x):
        layers = Layers()
        up, down = at("up", layers.weight(WIDTH, 50)), at("down", layers.weight(50, WIDTH))
        hidden = at("hidden", op.nn.gelu(op.matmul(at("x", x), up) + layers.weight(50)))
        return at("y", op.matmul(at("again", hidden), down))

    return module(body, (rows, WIDTH), dtype="float32")


# What is said, the collectives, and the share of each matrix that a rank holds.
PLANS = [
    ({"hidden": "S[1]"}, [SUM], [0.5, 0.5]),
    ({"up": "S[1]", "down": "S[0]"}, [SUM], [0.5, 0.5]),
    ({"up": "S[1]", "hidden": "R"}, [GATHER], [0.5, 1]),
    ({"up": "S[0]"}, [SUM], [0.5, 1]),
    ({"up": "R", "down": "S[0]"}, [SUM], [1, 0.5]),
    ({"x": "S[0]"}, [GATHER], [1, 1]),
    ({"hidden": "S[1]", "again": "S[0]"}, [GATHER, GATHER], [0.5, 1]),
    ({"y": "R"}, [], [1, 1]),
]


@pytest.mark.parametrize(("said", "kinds", "shares"), PLANS, ids=str)
def test_as_it_says(said, kinds, shares):
    ranks, x = Sharded(mlp(said), 2), Layers().array(6, WIDTH)
    assert_close(ranks(x), whole(mlp({}))(x))
    assert ranks.kinds == kinds
    assert [row.held / row.bytes for row in ranks.reports[1].weights] == shares


def test_in_tvmscript_with_a_named_mesh_and_weights_as_parameters():
    @I.ir_module
    class Module:
        I.module_attrs({"device_num": 2})
        I.module_global_infos({"mesh": [R.dist.device_mesh((2,), I.Range(0, 2))]})

        @R.function
        def main(
            x: R.Tensor((6, 32), "float32"),
            up: R.Tensor((32, 64), "float32"),
            down: R.Tensor((64, 32), "float32"),
        ):
            hidden = R.nn.relu(R.matmul(x, up))
            cut = R.dist.annotate_sharding(hidden, device_mesh="mesh[0]", placement="S[1]")
            return R.matmul(cut, down)

    x, up, down = (Layers().array(*shape) for shape in ((6, 32), (32, 64), (64, 32)))
    ranks = Sharded(Module, 2)
    assert_close(ranks(x, up, down), [(x @ up).clip(0) @ down])
    assert (ranks.kinds, ranks.share) == ([SUM], 0.5)


def test_heads_follow_from_one_annotation_and_the_mesh_orders_the_ranks():
    def attention(say):
        def body(x):
            q, k, v = (layers := Layers()).heads(x, 4, 2, 2)
            return layers.mixed(say(q), k, v)

        return module(body, (1, "length", WIDTH), dtype="float32")

    ranks = Sharded(attention(lambda q: annotated(q, "R, S[2]", (1, 2), (1, 0))), 2)
    x = Layers().array(1, 3, WIDTH)
    assert_close(ranks(x), whole(attention(lambda q: q))(x))
    assert (ranks.kinds, ranks.share) == ([SUM], 0.5)
    found = []
    relax.analysis.post_order_visit(ranks.modules[0]["main"], found.append)
    held = [x.value.numpy().tobytes() for x in found if type(x).__name__ == "GenericConst"]
    assert Layers().array(4 * HEAD, WIDTH)[2 * HEAD :].tobytes() in held


@pytest.mark.parametrize(
    ("mod", "count", "cause"),
    [
        (lambda: mlp({"up": "S[1]"}), 4, r"devices \[0, 1\], but the ranks are 0 to 3"),
        (lambda: mlp({"x": "S[0]"}, "rows"), 2, "of x splits axis 0, whose size is open"),
        (lambda: mlp({"x": "S[0]"}, 1), 2, "an axis of 1 among 2 ranks"),
        (lambda: mlp({"x": "S[2]"}), 2, "axis 2, which its type does not show"),
        (lambda: mlp({"x": "S[0], R"}), 2, "2 placements for a mesh of 1"),
        (lambda: mlp({"x": "S[0], S[1]"}, shape=(2, 2), devices=range(4)), 4, "groups of ranks"),
        (
            lambda: module(lambda x: op.distributed.redistribute_replica_to_shard(x, 2, 0), (4,)),
            2,
            "uses dist.redistribute_replica_to_shard",
        ),
    ],
)
def test_refusals(mod, count, cause):
    with pytest.raises(byoc.ByocError, match=cause):
        byoc.shard(mod(), 0, count)
