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


def _columns(x, first, end, step=1):
    return op.strided_slice(x, [3], [first], [end], [step], assume_inbound=True)


def half_split(x, cos, sin):
    """Of as many columns as `cos` has."""
    turned, depth = int(cos.ty.shape.values[3]), int(x.ty.shape.values[3])
    other = op.concat([-_columns(x, turned // 2, turned), _columns(x, 0, turned // 2)], 3)
    rotated = _columns(x, 0, turned) * cos + other * sin
    return let(op.concat([rotated, _columns(x, turned, depth)], 3) if turned < depth else rotated)


def interleaved(x, cos, sin):
    even, odd = (let(_columns(x, first, x.ty.shape.values[3], 2)) for first in (0, 1))
    pair = (even * cos - odd * sin, odd * cos + even * sin)
    return let(op.reshape(op.concat([op.expand_dims(part, 4) for part in pair], 4), x.ty.shape))


def writing(rotate, axis=2, counts=False):
    """A step from packed projections. The caches' keys lie along `axis`."""

    def heads_first(x):
        return let(op.permute_dims(x, [0, 2, 1, 3]))

    arranged = heads_first if axis == 1 else let

    def body(packed, keys, values, kept, cos, sin, positions):
        own, heads = int(keys.ty.shape.values[3 - axis]), int(packed.ty.shape.values[2])
        parts = let(op.split(heads_first(packed), [heads - 2 * own, heads - own], 1))
        q, k, v = (let(parts[i]) for i in range(3))
        q, k, v = rotate(q, cos, sin), arranged(rotate(k, cos, sin)), arranged(v)
        count = [let(positions + like(positions, 1))] if counts else []
        at = let(op.broadcast_to(positions, k.ty.shape))
        keys, values = (
            let(op.scatter_elements(c, at, x, axis)) for c, x in [(keys, k), (values, v)]
        )
        return static_cache(q, arranged(keys), arranged(values), kept), keys, values, *count

    return body


def written_step(depth, group, angles, own=2, axis=2, batch="b"):
    cache = (batch, own, "t", depth) if axis == 2 else (batch, "t", own, depth)
    tables = [(batch, 1, 1, "t", "bool"), *[(batch, 1, 1, angles)] * 2, (batch, 1, 1, 1, "int64")]
    return [(batch, 1, own * (group + 2), depth), cache, cache, *tables]


def at_any_row(arrays, rng):
    """The second sequence does not see its own row."""
    kept, positions = arrays[3], arrays[-1]
    filled([kept], rng)
    positions[...] = rng.integers(-kept.shape[3], kept.shape[3], positions.shape)
    np.put_along_axis(kept, positions, np.arange(len(kept)).reshape(positions.shape) != 1, 3)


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
WRITING = {
    name: Variant(body, shapes, "steps in front, cache written in place", dtype, at_any_row)
    for name, body, shapes, dtype in [
        ("half split", writing(half_split), written_step(128, 4, 128), BF16),
        ("interleaved", writing(interleaved, 1), written_step(64, 3, 32, axis=1), F32),
        ("partial", writing(half_split), written_step(80, 20, 32, own=1), "float16"),
    ]
}
# As Transformers' static cache counts its rows.
COUNTING = WRITING["half split"]._replace(
    body=writing(half_split, counts=True), shapes=written_step(64, 4, 64, batch=3)
)
# Their size `t` counts pages.
PAGED = {
    "pages": Variant(in_pages, pools(16, "int32"), "pages of 16 keys, bounds", BF16, shuffled),
    "long indices": Variant(in_pages, pools(64, "int64", 2), "pages of 64 keys", prepare=shuffled),
}
