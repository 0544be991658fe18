"""Formats of packed weights: each in Relax, and in NumPy with the same roundings."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from tvm import relax
from tvm.relax import op

from tests.support.graphs import let

GROUP = 32


class Weight(NamedTuple):
    """`build` makes the (N, K) matrix `dense` of variables for `arrays`."""

    arrays: list
    build: Callable
    dense: np.ndarray


def c(value, dtype):
    return relax.const(np.array(value).astype(dtype))


def _scales(rng, dtype, *shape):
    return rng.uniform(0.004, 0.02, shape).astype(dtype)


def _packed(codes, bits, dtype):
    """Along the last axis, the first code lowest."""
    count = 8 * np.dtype(dtype).itemsize // bits
    parts = codes.reshape(*codes.shape[:-1], -1, count) << np.arange(count) * bits
    return parts.sum(-1).astype(dtype)


def _nibbles(words, axis, order=None):
    """Of int32, along a new axis behind `axis`."""
    shifts = c(4 * np.array(order), "int32") if order else op.arange(0, 32, 4, "int32")
    shifts = op.reshape(shifts, (8, 1)) if axis == 0 else shifts
    return op.bitwise_and(op.right_shift(op.expand_dims(words, axis + 1), shifts), c(15, "int32"))


def _halves(q):
    return [op.bitwise_and(q, c(15, "uint8")), op.right_shift(q, c(4, "uint8"))]


def two_a_byte(rng, n, k, dtype, group=GROUP):
    codes, scales = rng.integers(0, 16, (n, k)), _scales(rng, dtype, n, k // group, 1)

    def build(q, s):
        grouped = op.reshape(op.stack(_halves(q), 2), (n, k // group, group))
        return op.reshape((op.astype(grouped, dtype) - c(8, dtype)) * s, (n, k))

    dense = (codes.reshape(n, -1, group) - 8).astype(dtype) * scales
    return Weight([_packed(codes, 4, "uint8"), scales], build, dense.reshape(n, k))


def signed_halves(rng, n, k, dtype):
    """The low nibbles are a row's first half. The last group is short, and each has an offset."""
    codes, group = rng.integers(-8, 8, (n, k)), 48
    scales, offsets = (_scales(rng, dtype, n, -(-k // group)) for _ in range(2))

    def build(q, s, o):
        four = c(4, "int8")
        parts = [op.right_shift(op.left_shift(q, four), four), op.right_shift(q, four)]
        s, o = (op.strided_slice(op.repeat(v, group, 1), [1], [0], [k]) for v in (s, o))
        return op.astype(op.concat(parts, 1), dtype) * s + o

    packed = (codes[:, : k // 2] & 15 | codes[:, k // 2 :] << 4).astype("int8")
    s, o = (np.repeat(v, group, 1)[:, :k] for v in (scales, offsets))
    return Weight([packed, scales, offsets], build, codes.astype(dtype) * s + o)


def gptq(rng, n, k, dtype, ordered=False):
    """Words along K, and zeros less one in words along N."""
    groups = k // GROUP
    codes, zeros = rng.integers(0, 16, (n, k)), rng.integers(0, 16, (groups, -(-n // 8) * 8))
    scales, order = _scales(rng, dtype, groups, n), (np.arange(k) // GROUP).astype("int32")
    order = rng.permutation(order) if ordered else order

    def build(q, z, s, g=None):
        z = op.strided_slice(op.reshape(_nibbles(z, 1), zeros.shape), [1], [0], [n])
        z, s = (op.take(v, g, 0) if ordered else op.repeat(v, GROUP, 0) for v in (z, s))
        steps = op.reshape(_nibbles(q, 0), (k, n)) - (z + c(1, "int32"))
        return op.permute_dims(op.astype(steps, dtype) * s)

    arrays = [_packed(codes, 4, "int32").T.copy(), _packed(zeros, 4, "int32"), scales]
    dense = (codes.T - zeros[order, :n] - 1).astype(dtype) * scales[order]
    return Weight(arrays + [order] * ordered, build, dense.T)


def awq(rng, n, k, dtype):
    """Words along N, which hold their even columns first."""
    wide = -(-n // 8) * 8
    codes, zeros = rng.integers(0, 16, (k, wide)), rng.integers(0, 16, (k // GROUP, wide))
    scales = _scales(rng, dtype, k // GROUP, n)

    def unpacked(words, rows):
        parts = _nibbles(words, 1, [0, 4, 1, 5, 2, 6, 3, 7])
        return op.strided_slice(op.reshape(parts, (rows, wide)), [1], [0], [n])

    def build(q, z, s):
        steps = unpacked(q, k) - op.repeat(unpacked(z, k // GROUP), GROUP, 0)
        return op.permute_dims(op.astype(steps, dtype) * op.repeat(s, GROUP, 0))

    order = (np.arange(0, wide, 8)[:, None] + [0, 2, 4, 6, 1, 3, 5, 7]).ravel()
    steps = (codes - np.repeat(zeros, GROUP, 0))[:, :n].astype(dtype)
    words = [_packed(v[:, order], 4, "int32") for v in (codes, zeros)]
    return Weight([*words, scales], build, (steps * np.repeat(scales, GROUP, 0)).T)


def nf4(rng, n, k, dtype):
    """A table of 16 values, the high nibble first, and blocks that run on across the rows."""
    codes, table = rng.integers(0, 16, n * k), rng.normal(0, 4, 16).astype("float32")
    scales = _scales(rng, "float32", n * k // 16, 1)

    def build(q, t, s):
        places = op.astype(op.reshape(op.stack(_halves(q)[::-1], 1), (n * k // 16, 16)), "int64")
        return op.reshape(op.astype(op.take(t, places) * s, dtype), (n, k))

    packed = (codes[::2] << 4 | codes[1::2]).astype("uint8")
    dense = (table[codes].reshape(-1, 16) * scales).astype(dtype)
    return Weight([packed, table, scales], build, dense.reshape(n, k))


def int8(rng, n, k, dtype):
    codes, scales = rng.integers(-128, 128, (n, k)).astype("int8"), _scales(rng, dtype, n, 1) / 8
    scales = scales.astype(dtype)
    return Weight(
        [codes, scales], lambda q, s: op.astype(q, dtype) * s, codes.astype(dtype) * scales
    )


def wrapping(rng, n, k, dtype):
    """Two bits each. The difference is of unsigned bytes, so that 0 - 1 is 255."""
    codes, scale = rng.integers(0, 4, (n, k)), c(2**-10, dtype)

    def build(q):
        parts = [op.floor_divide(q, c(4**at, "uint8")) for at in range(4)]
        steps = op.floor_mod(op.stack(parts, 2), c(4, "uint8")) - c(1, "uint8")
        return op.reshape(op.astype(steps, dtype) * scale, (n, k))

    return Weight([_packed(codes, 2, "uint8")], build, ((codes - 1) % 256 / 1024).astype(dtype))


def fp8_blocks(rng, n, k, dtype):
    codes = rng.normal(0, 4, (n, k)).astype("float8_e4m3fn")
    scales = _scales(rng, "float32", -(-n // 128), -(-k // 128))

    def build(q, s):
        spread = let(op.repeat(op.repeat(s, 128, 0), 128, 1))
        spread = op.strided_slice(spread, [0, 1], [0, 0], [n, k])
        return op.astype(op.astype(q, "float32") * spread, dtype)

    dense = codes.astype("float32") * scales.repeat(128, 0).repeat(128, 1)[:n, :k]
    return Weight([codes, scales], build, dense.astype(dtype))


FORMATS = {
    **{
        f.__name__: f
        for f in (two_a_byte, signed_halves, gptq, awq, nf4, int8, wrapping, fp8_blocks)
    },
    "gptq_ordered": lambda *args: gptq(*args, ordered=True),
}
