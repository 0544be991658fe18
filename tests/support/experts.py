"""Grouped matmuls as Relax spells them, and ends for their groups."""

import numpy as np
from tvm.relax import op


def grouped(x, w, ends, transposed=True, mode="clip"):
    rows, depth = list(x.ty.shape.values)
    groups = op.bucketize(op.arange(0, rows, 1, "int32"), ends, right=True)
    own = op.take(w, groups, 0, mode)
    own = op.permute_dims(own, [0, 2, 1]) if transposed else own
    product = op.matmul(op.reshape(x, [rows, 1, depth]), own, str(x.ty.dtype))
    return op.reshape(product, [rows, w.ty.shape[1 if transposed else 2]])


def gated(x, w, ends, scale):
    both = grouped(x, w, ends)
    half = w.ty.shape[1] // 2
    gate, up = (op.strided_slice(both, [1], [at], [at + half]) for at in (0, half))
    return op.nn.relu(gate) * scale - up


def edges_of(rng, rows, groups):
    """Spread; in a few groups; all in one; and ends outside the rows."""
    spread = np.sort(rng.integers(0, rows + 1, groups))
    yield spread
    yield np.sort(rng.choice(spread[:: max(groups // 3, 1)], groups))
    yield np.where(np.arange(groups) < groups // 2, 0, rows)
    yield 3 * spread - rows


def picked(x, w, groups):
    """With the weights on the left, as Transformers has it."""
    return op.squeeze(op.matmul(op.take(w, groups, 0, "fast"), op.expand_dims(x, 2)), 2)
