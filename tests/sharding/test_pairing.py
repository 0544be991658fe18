"""Which weights are split, with how many collectives, and that the values stay."""

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx
from tvm.relax import op

import byoc
from byoc.runner import flattened
from byoc.sharding.report import Sharding
from tests.support import blocks
from tests.support.blocks import HEAD, WIDTH, Layers
from tests.support.graphs import let, module
from tests.support.packed import FORMATS
from tests.support.sharding import Sharded, assert_close, whole

SUM, GATHER = "all_reduce", "all_gather"
X = np.random.default_rng(1).standard_normal((2, 3, WIDTH), "float32")


def of_tokens(body):
    return module(lambda x: body(Layers(), x), ("batch", "length", WIDTH), dtype="float32")


def checked(mod, count, *arrays):
    ranks = Sharded(mod, count)
    for own in ranks.modules:
        relax.analysis.well_formed(own)
        types = [[str(param.ty) for param in m["main"].params] for m in (own, mod)]
        assert types[0] == types[1]
    assert_close(ranks(*arrays or [X]), whole(mod)(*arrays or [X]))
    return ranks


def halves(layers, x):
    both = let(op.split(layers.linear(x, 128, True), 2, -1))
    return layers.linear(op.nn.silu(both[0]) * both[1], WIDTH)


def interleaved(layers, x):
    both = layers.linear(x, 128)
    gate, up = (op.strided_slice(both, [2], [at], [128], [2]) for at in (0, 1))
    return layers.linear(op.nn.silu(gate) * up, WIDTH)


def packed_heads(layers, x):
    parts = let(op.split(layers.linear(x, 8 * HEAD), [4 * HEAD, 6 * HEAD], 2))
    shapes = ([*list(x.ty.shape)[:2], heads, HEAD] for heads in (4, 2, 2))
    return layers.mixed(*(let(op.reshape(parts[at], shape)) for at, shape in enumerate(shapes)))


def heads_in_the_batch(layers, x):
    """As `bmm` has them, with a bias for each head."""
    batch, length, _ = x.ty.shape
    q, k, v = (
        let(op.reshape(op.permute_dims(part, [0, 2, 1, 3]), [batch * 4, length, HEAD]))
        for part in layers.heads(x, 4, 4, 4)
    )
    slopes = op.broadcast_to(layers.weight(4, 1, 1), [batch, 4, 1, length])
    scores = op.matmul(q, op.permute_dims(k, [0, 2, 1])) + op.reshape(
        slopes, [batch * 4, 1, length]
    )
    y = op.reshape(op.matmul(op.nn.softmax(scores), v), [batch, 4, length, HEAD])
    return layers.linear(op.reshape(op.permute_dims(y, [0, 2, 1, 3]), [batch, length, 32]), WIDTH)


def a_matrix_for_each_head(layers, x):
    """On the queries and on the result, as where a latent attention has absorbed two matmuls."""

    def by_head(part):
        product = op.matmul(op.permute_dims(part, [0, 2, 1, 3]), layers.weight(4, HEAD, HEAD))
        return let(op.permute_dims(product, [0, 2, 1, 3]))

    q, k, v = layers.heads(x, 4, 4, 4)
    y = by_head(op.nn.attention(by_head(q), k, v))
    return layers.linear(let(op.reshape(y, [*list(x.ty.shape)[:2], 4 * HEAD])), WIDTH)


def low_rank(layers, x):
    def adapted(x, width):
        return let(layers.linear(x, width) + layers.linear(layers.linear(x, 1), width))

    return adapted(let(op.nn.relu(adapted(x, 256))), WIDTH)


def weights_first(layers, x):
    hidden = op.nn.relu(op.matmul(layers.weight(64, WIDTH), op.permute_dims(x, [0, 2, 1])))
    return op.matmul(layers.weight(WIDTH, 64), hidden)


def experts(layers, x):
    """Every expert for every token, and then their weighted sum."""
    spread = op.expand_dims(x, 1)
    y = op.matmul(op.nn.relu(op.matmul(spread, layers.weight(3, 32, 64))), layers.weight(3, 64, 32))
    return op.sum(y * layers.weight(3, 1, 1), 1)


def norm_between(layers, x):
    return layers.linear(layers.norm(layers.linear(x, WIDTH)), 50)


# The ranks, the collectives, and the most that a rank may hold, in shares of 1 / ranks.
FORMS = {
    "mlp": (Layers.mlp, 2, [SUM], 1.01),
    "uneven": (lambda layers, x: layers.mlp(x, 50), 3, [SUM], 1.05),
    "gated": (Layers.gated, 2, [SUM], 1),
    "halves": (halves, 2, [SUM], 1),
    "interleaved": (interleaved, 2, [SUM], 1),
    "heads": (Layers.attention, 2, [SUM], 1),
    "fewer keys than ranks": (Layers.attention, 4, [SUM], 1.34),
    "nine heads on three": (lambda layers, x: layers.attention(x, 9, 3), 4, [SUM], 1.34),
    "packed heads": (packed_heads, 2, [SUM], 1),
    "heads in the batch": (heads_in_the_batch, 2, [SUM], 1),
    "a matrix for each head": (a_matrix_for_each_head, 2, [SUM], 1),
    "side by side": (lambda layers, x: layers.attention(x) + layers.gated(x), 2, [SUM], 1),
    "low rank": (low_rank, 2, [SUM, SUM], 1.01),
    "weights first": (weights_first, 2, [SUM], 1),
    "experts": (experts, 2, [SUM], 1.01),
    "a norm between": (norm_between, 3, [GATHER, GATHER], 1.16),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_form(form):
    body, count, kinds, share = FORMS[form]
    ranks = checked(of_tokens(body), count)
    assert ranks.kinds == kinds
    assert ranks.share * count <= share


def test_a_block_keeps_its_regions_and_compiles_for_hopper():
    mod = module(Layers("float16").block, (1, "length", WIDTH))
    own = byoc.shard(mod, 1, 2)
    heavy = [row.pattern for row in byoc.explain(own).regions if "pointwise" not in row.pattern]
    assert [name.partition(".")[2] for name in heavy] == [
        *("rms_norm", "matmul_shared_input", "attention", "matmul_all_reduce"),
        *("rms_norm", "matmul_gated", "matmul_all_reduce"),
    ]
    byoc.compile(own, "sm_90a")


def test_the_sum_of_experts_waits_until_they_are_added_up():
    (row,) = Sharding.of(byoc.shard(of_tokens(experts), 0, 2)).collectives
    assert (row.shape, row.bytes) == (["batch", "length", WIDTH], "batch*length*128")


def test_uneven_shares_take_turns_and_shared_layers_share_their_pieces():
    def share(new_weights):
        def body(layers, x):
            q, o = layers.weight(WIDTH, 3 * HEAD), layers.weight(3 * HEAD, WIDTH)
            outer = list(x.ty.shape)[:2]
            for _ in range(2):
                heads = let(op.reshape(op.matmul(x, q), [*outer, 3, HEAD]))
                x = let(x + op.matmul(op.reshape(op.nn.softmax(heads), [*outer, 3 * HEAD]), o))
                if new_weights:
                    q, o = layers.weight(WIDTH, 3 * HEAD), layers.weight(3 * HEAD, WIDTH)
            return x

        reports = (Sharding.of(byoc.shard(of_tokens(body), rank, 2)) for rank in range(2))
        return [report.held / report.bytes for report in reports]

    assert (share(True), share(False)) == ([1 / 2, 1 / 2], [2 / 3, 1 / 3])


def test_the_report_says_why_a_weight_is_whole_or_gathered():
    def body(layers, x):
        y = op.nn.conv1d(op.permute_dims(x, [0, 2, 1]), layers.weight(4, WIDTH, 1))
        wide = let(op.nn.softmax(layers.linear(x, 1024)))
        return y, layers.linear(wide, 2), layers.linear(op.tanh(x), 4)

    report = byoc.explain(byoc.shard(of_tokens(body), 0, 4))
    assert {row.reason for row in report.sharding.weights} == {
        "nn.conv1d is not split",
        "by columns, and gathered",
        "its 2 columns do not go into 4 ranks",
        "it is too small to be worth a collective",
    }
    assert "(nn.softmax) needs all its columns" in str(report)
    assert "batch*length*4096" in str(report)


@pytest.mark.parametrize("count", [2, 4])
def test_a_cache_of_the_librarys_own_is_split_and_a_tied_table_is_held_once(count):
    mod = blocks.decoding_step()
    ranks, wanted = Sharded(mod, count), whole(mod)
    for arguments in blocks.steps():
        assert_close(ranks(*arguments), wanted(*arguments))
    assert ranks.kinds == [SUM, SUM, SUM, GATHER]
    table, *others = ranks.reports[0].weights
    assert table.held <= 1.3 * table.bytes / count
    assert [row.bytes // row.held for row in others if "cache" in row.reason] == [2, 2]


@pytest.mark.parametrize(
    ("mode", "index"), [("fast", 50), ("fast", -1), ("clip", 77), ("wrap", -3)]
)
def test_an_index_outside_a_split_table_means_what_it_did(mode, index):
    table = Layers().weight(50, 4)
    ranks = Sharded(module(lambda ids: op.take(table, ids, 0, mode), (2, "int32")), 2)
    ids = np.int32([3, index])
    if mode == "fast":
        assert all(isinstance(f.exception(), IndexError) for f in ranks.each(lambda run: run(ids)))
    else:
        np.testing.assert_array_equal(ranks(ids)[0], table.value.numpy().take(ids, 0, mode=mode))
    assert ranks.kinds == [SUM]


def test_only_what_is_new_in_a_callers_cache_travels():
    def body(x, *past):
        q, *new = (layers := Layers()).heads(x, 4, 2, 2)
        k, v = (let(op.concat(both, 1)) for both in zip(past, new, strict=True))
        return layers.mixed(q, k, v), k, v

    mod = module(body, (2, "length", WIDTH), *[(2, "past", 2, HEAD)] * 2, dtype="float32")
    ranks = checked(mod, 4, X, *Layers().array(2, 2, 5, 2, HEAD))
    assert ranks.kinds == [GATHER, GATHER, SUM]
    assert [row.shape[1] for row in ranks.reports[0].collectives] == ["length"] * 3


@pytest.mark.sweep(packing=["two_a_byte", "signed_halves", "gptq", "awq", "nf4"], count=[2])
def test_packed_weights_stay_packed(packing, count):
    rng = np.random.default_rng(0)
    up, down = (FORMATS[packing](rng, *shape, "float32") for shape in ((384, 64), (64, 384)))

    def body(x):
        first, second = (
            w.build(*(relax.const(a, a.dtype.name) for a in w.arrays)) for w in (up, down)
        )
        return op.matmul(op.nn.relu(op.matmul(x, op.permute_dims(first))), op.permute_dims(second))

    ranks = Sharded(module(body, ("rows", 64), dtype="float32"), count)
    x = rng.standard_normal((3, 64), "float32")
    assert_close(ranks(x), [np.maximum(x @ up.dense.T, 0) @ down.dense.T])
    assert ranks.regions == [["cutlass.matmul_packed"] * 2 + ["nccl.all_reduce"]] * count
    assert ranks.share * count <= 1.15


def test_a_decode_in_a_kernel_is_split_too():
    rng = np.random.default_rng(0)
    words, scales = rng.integers(0, 1 << 32, (2, 64, 8), "uint32"), Layers().array(2, 64, 2)

    def decode(words, scales):
        def weight(n, k):
            code = words[n, k // 8] >> (k % 8 * 4).astype("uint32") & tirx.const(15, "uint32")
            return code.astype("float32") * scales[n, k // 32]

        return te.compute((64, 64), weight)

    def body(x):
        for packed in zip(words, scales, strict=True):
            weight = relax.BlockBuilder.current().emit_te(decode, *map(relax.const, packed))
            x = op.matmul(x, op.permute_dims(weight))
        return x

    ranks = checked(module(body, (3, 64), dtype="float32"), 2, Layers().array(3, 64))
    assert ranks.regions == [["cutlass.matmul_packed"] * 2 + ["nccl.all_reduce"]] * 2
    assert ranks.share < 0.52


def test_weights_that_are_parameters_are_cut_once_when_they_are_prepared():
    def body(x, up, down):
        return op.matmul(op.nn.relu(op.matmul(x, up)), down)

    mod = module(body, ("batch", 3, WIDTH), (WIDTH, 64), (64, WIDTH), dtype="float32")
    weights = Layers().array(WIDTH, 64), Layers().array(64, WIDTH)
    assert checked(mod, 2, X, *weights).kinds == [SUM]
    mod["main"] = mod["main"].with_attr("num_input", 1)
    prepare = checked(mod, 2, X, *weights).runners[1].vm["main_transform_params"]
    pieces = flattened(prepare(*map(tvm.runtime.tensor, weights)))
    assert sorted(p.tobytes() for p in pieces) == sorted(
        (weights[0][:, 32:].tobytes(), weights[1][32:].tobytes())
    )


def test_branches_and_other_functions_are_sharded_too():
    layers, builder = Layers(), relax.BlockBuilder()
    helper = builder.add_func(of_tokens(Layers.mlp)["main"].without_attr("global_symbol"), "helper")
    x, flag = (
        relax.Var("x", relax.TensorType(X.shape, "float32")),
        relax.Var("f", relax.TensorType([], "bool")),
    )
    chosen = op.matmul(op.tanh(op.matmul(x, layers.weight(WIDTH, 48))), layers.weight(48, WIDTH))
    with builder.function("main", [x, flag]):
        builder.emit_func_output(builder.emit(relax.If(flag, chosen, helper(x))))
    mod = builder.get()
    ranks = checked(mod, 2, X, np.array(True))
    assert_close(ranks(X, np.array(False)), whole(mod)(X, np.array(False)))
    assert [row.function for row in ranks.reports[0].collectives] == ["helper", "main"]
