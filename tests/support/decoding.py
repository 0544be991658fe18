"""Attention of few queries over a cache, as decoders spell it."""

import numpy as np
from tvm.relax import op

from tests.support.attention_variants import (
    BF16,
    F32,
    LOWEST,
    Variant,
    guarded,
    like,
    lowered,
    scores,
    weigh,
)
from tests.support.graphs import let


def step(depth, group, queries=1, keys="t"):
    return [("b", 2 * group, queries, depth), *[("b", 2, keys, depth)] * 2]


def repeated(x, q):
    """Transformers' `repeat_kv`."""
    (batch, own, *rest), heads = x.ty.shape.values, q.ty.shape.values[1]
    copies = op.broadcast_to(op.expand_dims(x, 2), [batch, own, heads // own, *rest])
    return let(op.reshape(copies, [batch, heads, *rest]))


def static_cache(q, k, v, kept):
    return guarded(lowered(scores(q, repeated(k, q), True), kept), repeated(v, q))


def additive(q, k, v, mask):
    return weigh(scores(q, repeated(k, q)) + mask, repeated(v, q))


def capped_with_sink(q, k, v, sinks):
    logits = scores(q, repeated(k, q))
    logits = let(op.tanh(logits / like(logits, 2)) * like(logits, 2))
    *outer, keys = logits.ty.shape.values
    weights = op.nn.softmax(op.concat([logits, op.broadcast_to(sinks, [*outer, 1])], -1))
    weights = op.strided_slice(weights, [3], [0], [keys], assume_inbound=True)
    return op.matmul(weights, repeated(v, q))


def with_lengths(q, k, v, lengths):
    batch, _, keys, _ = k.ty.shape.values
    kept = op.arange(0, keys, 1, lengths.ty.dtype) < op.expand_dims(lengths, 1)
    return static_cache(q, k, v, op.reshape(kept, [batch, 1, 1, keys]))


def in_pages(q, keys, values, table, lengths):
    """The pages of K hold their keys by head, and those of V their heads by key."""
    batch, count = table.ty.shape.values
    _, heads, size, depth = keys.ty.shape.values
    k = op.permute_dims(op.take(keys, table, 0, mode="fast"), [0, 2, 1, 3, 4])
    k = let(op.reshape(k, [batch, heads, count * size, depth]))
    v = op.reshape(op.take(values, table, 0, mode="fast"), [batch, count * size, heads, depth])
    return with_lengths(q, k, let(op.permute_dims(v, [0, 2, 1, 3])), lengths)


def pools(size, index, queries=1):
    pages = [(90, 2, size, 64), (90, size, 2, 64)]
    return [("b", 8, queries, 64), *pages, ("b", "t", index), ("b", index)]


def shuffled(arrays, rng):
    _, keys, _, table, lengths = arrays
    table[...] = rng.integers(0, len(keys), table.shape)
    lengths[:] = rng.integers(0, table.shape[1] * keys.shape[2] + 1, len(lengths))


def filled(arrays, rng):
    """Padding on the left, an empty end, a hole, and a third sequence that sees nothing."""
    mask = arrays[-1]
    batch, _, queries, keys = mask.shape
    first, end = np.sort(rng.integers(0, keys + 1, (2, batch, 1, 1, 1)), 0)
    at = np.arange(keys)
    kept = (at >= first // 2) & (at <= end + np.arange(queries)[:, None]) & (at // 40 != 9)
    kept[2::3, :, 0] = False
    mask[...] = kept if mask.dtype == bool else np.where(kept, 0, LOWEST)


def ragged(arrays, rng):
    lengths, keys = arrays[-1], arrays[1].shape[2]
    lengths[:] = rng.integers(1, keys + 9, len(lengths))
    lengths[2::3] = 0


def _mask(queries=1, dtype="bool"):
    return ("b", 1, queries, "t", dtype)


DECODING = {
    "static cache": Variant(static_cache, [*step(128, 4), _mask()], "bool mask", BF16, filled),
    "finite fill": Variant(additive, [*step(80, 7, 3), _mask(3, BF16)], "16 mask", BF16, filled),
    "cap and sinks": Variant(capped_with_sink, [*step(256, 8), (16, 1, 1)], "tanh", BF16),
    "lengths": Variant(with_lengths, [*step(96, 3), ("b", "int32")], "bounds", F32, ragged),
    "bias by head": Variant(additive, [*step(64, 2, 2), (4, 2, "t")], "float16 mask"),
}
# Their size `t` counts pages.
PAGED = {
    "pages": Variant(in_pages, pools(16, "int32"), "pages of 16 keys, bounds", BF16, shuffled),
    "long indices": Variant(in_pages, pools(64, "int64", 2), "pages of 64 keys", prepare=shuffled),
}
