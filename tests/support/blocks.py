"""Transformer blocks in Relax, whose weights are seeded constants."""

import numpy as np
from tvm import relax
from tvm.relax import op

from byoc.remainder import writes
from tests.support.graphs import let, module

WIDTH, HEAD, VOCABULARY, KEYS = 32, 8, 50, 6


class Layers:
    """Each call makes new weights."""

    def __init__(self, dtype="float32"):
        self._rng, self.dtype = np.random.default_rng(0), dtype

    def array(self, *shape):
        return (self._rng.standard_normal(shape) / shape[-1] ** 0.5).astype(self.dtype)

    def weight(self, *shape):
        return relax.const(self.array(*shape), self.dtype)

    def linear(self, x, width, bias=False):
        y = let(op.matmul(x, op.permute_dims(self.weight(width, int(let(x).ty.shape[-1])))))
        return let(y + self.weight(width)) if bias else y

    def norm(self, x):
        return let(op.nn.rms_norm(x, self.weight(WIDTH) * relax.const(5, self.dtype), axes=[-1]))

    def mlp(self, x, hidden=64):
        return self.linear(op.nn.gelu(self.linear(x, hidden, True)), WIDTH, True)

    def gated(self, x, hidden=64):
        return self.linear(op.nn.silu(self.linear(x, hidden)) * self.linear(x, hidden), WIDTH)

    def heads(self, x, *counts):
        """Each is (batch, length, heads, size)."""
        outer = list(x.ty.shape)[:2]
        return [let(op.reshape(self.linear(x, n * HEAD), [*outer, n, HEAD])) for n in counts]

    def mixed(self, q, k, v, *bias):
        y = op.nn.attention(q, k, v, *bias, causal_mask=None if bias else "TopLeft")
        batch, length, heads, _ = q.ty.shape
        return self.linear(let(op.reshape(y, [batch, length, heads * HEAD])), WIDTH)

    def attention(self, x, heads=4, groups=2):
        return self.mixed(*self.heads(x, heads, groups, groups))

    def block(self, x, **options):
        x = let(x + self.attention(self.norm(x), **options))
        return let(x + self.gated(self.norm(x)))


def decoding_step(dtype="float32"):
    """From a token and its position to logits. It keeps its own cache, and ties its table."""
    layers = Layers(dtype)

    def body(token, position):
        table, written = layers.weight(VOCABULARY, WIDTH), []
        x = let(op.take(table, token, 0))
        q, *new = layers.heads(layers.norm(x), 4, 2, 2)
        places = let(op.broadcast_to(position, [1, 1, 2, HEAD]))
        for number, row in enumerate(new):
            zeros = relax.const(np.zeros((1, KEYS, 2, HEAD), dtype), dtype)
            cache = let(writes.state(zeros, number))
            written.append((cache, let(op.scatter_elements(cache, places, row, 1))))
        is_seen = op.reshape(op.arange(KEYS) <= position, [1, 1, 1, KEYS])
        mask = let(op.where(is_seen, relax.const(0, dtype), relax.const(-1e4, dtype)))
        x = let(x + layers.mixed(q, written[0][1], written[1][1], mask))
        x = let(x + layers.gated(layers.norm(x)))
        return writes.returning(let(op.matmul(layers.norm(x), op.permute_dims(table))), written)

    mod = module(body, (1, 1, "int64"), (1, "int64"))
    mod["main"] = mod["main"].with_attr(writes.ATTRIBUTE, True)
    return mod


def steps():
    """Arguments for `decoding_step`, in order."""
    return [(np.array([[token]]), np.array([at])) for at, token in enumerate((49, 0, 17, 30))]
