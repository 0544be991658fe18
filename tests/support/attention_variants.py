"""Attention with wide heads, windows, steps on the scores, sinks and packed sequences."""

from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
from tvm import ir
from tvm.relax import op

import byoc
from byoc.runner import Runner
from tests.support.attention import assert_same_attention, const
from tests.support.graphs import let, module
from tests.support.reference import interpret, random_inputs

BF16, F16, F32 = "bfloat16", "float16", "float32"
LOWEST = float(ml_dtypes.finfo(BF16).min)


class Variant(NamedTuple):
    """The report's line must hold `features`. `prepare` mends the random inputs."""

    body: Callable
    shapes: list
    features: str
    dtype: str = F16
    prepare: Callable = lambda arrays, rng: None

    def module(self):
        return module(self.body, *self.shapes, dtype=self.dtype)

    def check(self, target, sizes):
        mod = self.module()
        runner = Runner(byoc.compile(mod, target))
        for bound in (dict(zip("bst", values, strict=True)) for values in sizes):
            arrays = random_inputs(mod, bound)
            self.prepare(arrays, np.random.default_rng(1))
            for pair in zip(runner(*arrays), interpret(mod, arrays, bound), strict=True):
                assert_same_attention(*pair)


def by_position(depth, heads=2, own_heads=2, value_depth=None):
    return [
        ("b", "s", heads, depth),
        ("b", "t", own_heads, depth),
        ("b", "t", own_heads, value_depth or depth),
    ]


def by_head(depth, keys="t", heads=2):
    return [("b", heads, "s", depth), *[("b", heads, keys, depth)] * 2]


def operator(causal=None, window=None):
    size = window and ir.prim.IntImm("int32", window)
    return lambda *qkv: op.nn.attention(*qkv, causal_mask=causal, window_size=size)


def like(x, value):
    return const(value, str(x.ty.dtype))


def scores(q, k, wide=False):
    product = op.matmul(q, op.permute_dims(k, [0, 1, 3, 2]), out_dtype=F32 if wide else None)
    return let(product * const(0.125, F32 if wide else str(q.ty.dtype)))


def weigh(logits, v):
    return op.matmul(op.astype(op.nn.softmax(logits), v.ty.dtype), v)


def guarded(logits, v):
    """With PyTorch's zeros for a row that sees no key."""
    alive = op.astype(op.not_equal(logits := let(logits), like(logits, -np.inf)), "int8")
    seen = op.astype(op.max(alive, [-1], True), "bool")
    weights = op.where(seen, op.nn.softmax(logits), like(logits, 0))
    return op.matmul(op.astype(weights, v.ty.dtype), v)


def positions(q, k, dtype="int64"):
    rows, columns = (let(op.arange(0, x.ty.shape.values[2], 1, dtype)) for x in (q, k))
    return let(op.expand_dims(rows, 1)), columns


def window(q, k, size):
    """As Transformers spells it."""
    rows, columns = positions(q, k)
    return op.logical_and(columns > rows - const(size, "int64"), columns <= rows)


def lowered(logits, kept, fill=-np.inf):
    return let(logits + op.where(kept, like(logits, 0), like(logits, fill)))


def padded_window(q, k, v, kept):
    return guarded(lowered(scores(q, k, True), op.logical_and(window(q, k, 100), kept)), v)


def both_sides(q, k, v):
    rows, columns = positions(q, k)
    return weigh(lowered(scores(q, k), op.abs(rows - columns) <= const(20, "int64"), -65504), v)


def capped(q, k, v, wide=False):
    logits = scores(q, k, wide)
    logits = let(op.tanh(logits / like(logits, 2)) * like(logits, 2))
    return weigh(lowered(logits, window(q, k, 150), -65504), v)


def alibi(q, k, v, slopes):
    """The bias and the causal mask are one tensor, as a caller of SDPA makes them."""
    rows, columns = positions(q, k)
    bias = op.abs(slopes) * like(q, 0.125) * op.astype(columns - rows, q.ty.dtype)
    return weigh(scores(q, k) + op.where(columns <= rows, bias, like(q, -np.inf)), v)


def two_biases(q, k, v, by_head, by_window, gain):
    return weigh(scores(q, k) * op.sigmoid(gain) + (by_head + by_window), v)


def gated(q, k, v, by_query, flipped):
    logits = scores(q, k)
    return weigh(op.where(flipped, op.negative(logits), logits * op.sigmoid(logits)) * by_query, v)


def with_sink(q, k, v, sinks, kept):
    logits = lowered(scores(q, k), op.logical_and(window(q, k, 40), kept), LOWEST)
    *outer, keys = logits.ty.shape.values
    both = let(op.concat([logits, op.broadcast_to(sinks, [*outer, 1])], -1))
    weights = op.nn.softmax(both - op.max(both, [-1], True))
    return op.matmul(op.strided_slice(weights, [3], [0], [keys], assume_inbound=True), v)


def bounded(q, k, v, first, end):
    keys = positions(q, k, "int32")[1]
    return guarded(lowered(scores(q, k), op.logical_and(keys >= first, keys < end)), v)


def moving_bounds(arrays, rng):
    _, k, _, first, end = arrays
    rows, keys = np.arange(first.shape[2])[:, None], k.shape[2]
    first[...] = rows // 50 * 50 - rng.integers(0, 9, first.shape)
    end[...] = np.where(rng.random(end.shape) < 0.05, -7, rows + keys // 3)
    end[1::2, :, 130:] = 0


def one_mask(q, k, v, bias, kept):
    return weigh(lowered(let(scores(q, k) + bias), kept, LOWEST), v)


def documents(arrays, rng):
    """Each query sees its own document so far. A few see nothing, and so weigh all keys."""
    kept = arrays[-1]
    rows, columns = np.ogrid[: kept.shape[2], : kept.shape[3]]
    kept[...] = (rows // 150 == columns // 150) & (columns <= rows)
    kept[1::2, :, :3] = False


def gapped_documents(arrays, rng):
    """As a bias. Within their bounds, some rows are zeros, some not, and some hide further keys."""
    bias = arrays[-1]
    documents([kept := np.empty(bias.shape, bool)], rng)
    bias[:, :, 20:200] = 0
    bias[:, :, 60:][rng.random(bias[:, :, 60:].shape) < 0.01] = -np.inf
    bias[~kept] = -np.inf


def exempting(q, k, v, bias, rows, kept):
    logits = let(scores(q, k) + bias)
    return weigh(op.where(op.where(rows, const(True, "bool"), kept), logits, like(q, -np.inf)), v)


def some_exempt_rows(arrays, rng):
    """Warps with all, some and none of them, over tiles that are hidden whole and in part."""
    *_, rows, kept = arrays
    rows[:, :, 16:48], rows[:, :, 64:96] = True, False
    kept[..., :1], kept[..., 128:256] = True, False


def masked_bias(q, k, v, bias, kept):
    return op.nn.attention_bias(q, k, v, op.where(kept, bias, like(bias, -np.inf)))


def packed(causal=None, window=None):
    def body(q, k, v, rows, columns):
        longest, size = const(1 << 20, "int32"), window and ir.prim.IntImm("int32", window)
        return op.nn.attention_var_len(q, k, v, rows, longest, columns, longest, None, causal, size)

    return body


def ragged_starts(arrays, rng):
    """Some sequences are empty."""
    q, k, _, rows, columns = arrays
    shares = np.sort([0, 1, *rng.random(len(rows) - 3), 1]) ** 2
    rows[:], columns[:] = (shares * q.shape[1]).astype(int), (shares * k.shape[1]).astype(int)


def one_faulty_sequence(arrays, rng):
    """Its NaN must reach no other."""
    ragged_starts(arrays, rng)
    *_, v, _, columns = arrays
    if columns[4] < columns[5]:
        v[:, columns[4], 0, 0] = np.nan


def repeated(q, k, v):
    return op.nn.attention(q, op.repeat(k, 2, 2), op.tile(v, [1, 1, 2, 1]))


_STARTS = [(8, "int32")] * 2
VARIANTS = {
    "heads of 256": Variant(operator("TopLeft"), by_position(256, 2, 1), "of 256", BF16),
    "heads of 192 and 128": Variant(operator(), by_position(192, 1, 1, 128), "192 and 128"),
    "heads of 160 with a bias": Variant(
        op.nn.attention_bias, [*by_position(160), (1, 2, "s", "t")], "float16 mask"
    ),
    "heads of 512": Variant(operator(), by_position(512, 1, 1), "of 512"),
    "odd heads in fp32": Variant(operator(), by_position(300, 1, 1, 263), "300 and 263", F32),
    "window": Variant(operator("BottomRight", 70), by_position(128), "from -69 to +0"),
    "padded window": Variant(
        padded_window, [*by_head(256), ("b", 1, 1, "t", "bool")], "-99 to +0 of each query, bool"
    ),
    "both sides": Variant(both_sides, by_head(64, "s"), "from -20 to +20"),
    "soft cap": Variant(capped, by_head(128, "s"), "-149 to +0 of each query, tanh"),
    "soft cap in fp32": Variant(lambda q, k, v: capped(q, k, v, True), by_head(64, "s"), "tanh"),
    "alibi": Variant(alibi, [*by_head(128, "s"), (2, 1, 1)], "causal, subtract + multiply + add"),
    "two biases": Variant(
        two_biases, [*by_head(32), (2, "s", "t"), ("b", 1, "s", "t"), (2, 1, 1)], "multiply + add"
    ),
    "gated": Variant(gated, [*by_head(64), ("s", 1), ("s", "t", "bool")], "silu + where"),
    "sink": Variant(
        with_sink, [*by_head(64), (2, 1, 1), ("b", 1, 1, "t", "bool")], "query, sinks, bool", BF16
    ),
    "bounds": Variant(
        bounded, [*by_head(128), *[("b", 1, "s", 1, "int32")] * 2], "bounds", F16, moving_bounds
    ),
    "surveyed mask": Variant(
        one_mask,
        [*by_head(16, heads=32), (32, 1, "t"), ("b", 1, "s", "t", "bool")],
        "bounds for each query, bfloat16 mask, bool mask, exempt rows",
        BF16,
        documents,
    ),
    "surveyed bias": Variant(
        op.nn.attention_bias,
        [*by_position(64, 16), ("b", 1, "s", "t")],
        "bounds for each query, float16 mask, exempt rows",
        prepare=gapped_documents,
    ),
    "bias under a mask": Variant(
        masked_bias,
        [*by_position(64), (1, 2, "s", "t"), ("b", 1, 1, "t", "bool")],
        "float16 mask, bool mask",
    ),
    "exempt rows": Variant(
        exempting,
        [*by_head(64), (2, 1, "t"), ("b", 2, "s", 1, "bool"), ("b", 1, "s", "t", "bool")],
        "float16 mask, bool mask, exempt rows",
        prepare=some_exempt_rows,
    ),
    "packed": Variant(packed(), [*by_position(64), *_STARTS], "packed", F16, one_faulty_sequence),
    "packed and causal": Variant(
        packed("BottomRight"),
        [*by_position(128, 4), *[(8, "int64")] * 2],
        "packed sequences, causal",
        BF16,
        ragged_starts,
    ),
    "repeated heads": Variant(repeated, by_position(64, 4), "4 heads"),
}
