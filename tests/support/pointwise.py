"""Graphs of one or a few pointwise or reducing kernels. Between them they use each schedule."""

from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from tvm import relax
from tvm.relax import op
from tvm.relax.op import nn

from byoc.codegen.pointwise import schedule
from tests.support.graphs import let, module


def as_if_large():
    """Small tensors get the schedules of those that fill the card many times over."""
    return mock.patch.object(schedule, "_BUSY_THREADS", 1)


class Case(NamedTuple):
    body: Any
    shapes: list
    kernels: int = 1
    dtype: str = "float16"

    def module(self):
        return module(self.body, *self.shapes, dtype=self.dtype)


def part(x, axis, start, end, step=1):
    return op.strided_slice(x, [axis], [start], [end], [step], assume_inbound=True)


def rotary(x, cos, sin):
    heads = let(
        op.permute_dims(op.reshape(x, [x.ty.shape[0], x.ty.shape[1], -1, 32]), [0, 2, 1, 3])
    )
    turned = op.concat([-part(heads, 3, 16, 32), part(heads, 3, 0, 16)], 3)
    return heads * cos + turned * sin


def queries_and_keys(x, cos):
    both = let(op.cumsum(x, 2))
    return tuple(rotary(let(part(both, 2, *ends)), cos, cos) for ends in ((0, 64), (64, 96)))


def interleaved(x, c):
    even, odd = let(part(x, 1, 0, 16, 2)), let(part(x, 1, 1, 16, 2))
    return op.reshape(op.stack([even * c - odd, odd * c + even], 2), x.ty.shape)


def windows(x):
    rolled = op.concat([part(x, 1, 3, 14), part(x, 1, 0, 3)], 1)
    tiles = op.permute_dims(op.reshape(rolled, [2, 2, 7, 2, 7, 24]), [0, 1, 3, 2, 4, 5])
    return op.reshape(tiles, [8, 49, 24])


def gated(x):
    halves = let(op.split(x, 2, -1))
    return nn.silu(halves[0]) * halves[1]


def embedding(table, ids, positions):
    rows = op.abs(op.astype(ids, "int64"))
    return op.take(table, rows, 0) + part(positions, 0, 0, ids.ty.shape[1])


def two_results(x, y):
    total = let(x + y)
    return total, op.astype(op.tanh(total), "bfloat16")


def channel_norm(x, g):
    centred = let(x - op.mean(x, [1], True))
    return (
        centred / op.sqrt(op.mean(centred * centred, [1], True) + relax.const(1e-3, x.ty.dtype)) * g
    )


def with_statistics(x):
    mean = let(op.mean(x, [1], True))
    return mean, nn.relu(x - mean)


def group_norm(groups, channel):
    axes = [2, 3] if channel == 1 else [1, 2]
    return lambda x, g, b: nn.silu(nn.group_norm(x, g, b, groups, channel, axes))


def upsampled(x):
    rows = relax.const(np.arange(12) // 2)
    return op.take(op.take(x, rows, 1, mode="clip"), rows, 2, mode="clip")


def causal_mask(x):
    at = let(op.arange(0, x.ty.shape[1], 1, "int64"))
    return op.where(
        op.less_equal(at, op.expand_dims(at, 1)), op.expand_dims(x, 1), relax.const(-9, "float16")
    )


CASES = {
    "bias on odd images": Case(lambda x, b: nn.gelu(x + b), [(3, 8, 7, 7), (8, 1, 1)]),
    "odd count": Case(lambda x: op.exp(x), [(3, 331)], dtype="float32"),
    "a scalar": Case(lambda x, y: x * y, [(), ()]),
    "open sizes": Case(lambda x, y: x * y + x, [("n", "m"), ("m",)], dtype="bfloat16"),
    "two results": Case(two_results, [(5, 48), (5, 48)]),
    "bytes": Case(lambda x, y: op.maximum(x * y, x), [(9, 32), (32,)], dtype="int8"),
    "transpose": Case(lambda x: op.permute_dims(x, [0, 2, 1]), [(2, 40, 64)]),
    "to channels last": Case(lambda x: op.permute_dims(x, [0, 2, 3, 1]), [(2, 32, 7, 7)]),
    "short odd runs": Case(lambda x: op.permute_dims(x, [0, 3, 1, 2]), [("n", 3, 3, 16)]),
    "long odd runs": Case(
        lambda x, b: (y := let(op.permute_dims(x, [0, 3, 1, 2]) + b), op.astype(y, "float16")),
        [("n", 7, 7, 128), (128, 1, 1)],
        dtype="float32",
    ),
    "odd tokens": Case(lambda x: op.permute_dims(x, [1, 2, 0]), [(197, 3, 48)], dtype="float32"),
    "from channels last": Case(
        lambda x, y: op.permute_dims(x, [0, 2, 1]) + y, [(2, "n", 24), (2, 24, "n")]
    ),
    "rotary": Case(rotary, [(2, "n", 96), ("n", 32), ("n", 32)], dtype="bfloat16"),
    "shared tables": Case(lambda x, c, s: x * c + s, [(2, 8, 6, 128), (6, 128), (6, 128)]),
    "queries and keys": Case(queries_and_keys, [(2, "n", 96), ("n", 32)], dtype="float32"),
    "interleaved rotary": Case(interleaved, [(6, 16), (8,)]),
    "shifted windows": Case(windows, [(2, 14, 14, 24)]),
    "reshape across a permute": Case(
        lambda x: op.reshape(op.permute_dims(x), [4, 15]) + op.reshape(x, [4, 15]), [(6, 10)]
    ),
    "gate behind a split": Case(gated, [("n", 80)]),
    "growing cache": Case(lambda a, b: op.concat([a, b], 1), [(2, "m", 16), (2, "n", 16)]),
    "uneven parts": Case(lambda a, b: op.concat([a, op.exp(b), a], 1), [(7, 3), (7, 10)]),
    "last row": Case(lambda x: part(x, 1, x.ty.shape[1] - 1, x.ty.shape[1]), [(2, "n", 24)]),
    "padding": Case(
        lambda x: nn.pad(op.flip(x, 2), [0, 0, 1, 2, 8, 0], pad_value=2.0), [(2, 3, 16)]
    ),
    "reflection": Case(lambda x: nn.pad(x, [0, 0, 2, 3], "reflect"), [(4, 9)]),
    "repeated heads": Case(lambda x: op.repeat(op.tile(x, [2, 1, 1]), 3, 1), [(2, 2, 16)]),
    "embedding": Case(embedding, [(130, 24), (2, "n", "int8"), (64, 24)]),
    "upsampling": Case(upsampled, [(2, 6, 6, 16)]),
    "causal mask": Case(causal_mask, [(2, "n")]),
    "softmax": Case(lambda x, y: nn.softmax(x + y), [(3, 5, 200), (200,)]),
    "odd softmax": Case(
        lambda x, y, b: (z := let(nn.softmax(x + y + b)), op.negative(z)),
        [("n", 3, 5, 77), ("n", 3, 5, 77), ("n", 1, 1, 77)],
    ),
    "short softmax": Case(lambda x: nn.softmax(x), [(70, 3)], dtype="float32"),
    "long softmax": Case(lambda x: nn.log_softmax(x), [(2, 9001)], dtype="float32"),
    "open softmax": Case(lambda x: nn.softmax(x), [("m", "n")]),
    "softmax down columns": Case(lambda x: nn.softmax(x, 1), [(2, 150, 24)]),
    "channel norm": Case(channel_norm, [(2, 48, 5, 8), (48, 1, 1)], dtype="float32"),
    "a result and its mean": Case(with_statistics, [(9, 520)]),
    "group norm": Case(group_norm(4, 1), [(2, 12, 8, 9), (12,), (12,)]),
    "group norm, channels last": Case(group_norm(4, 3), [(2, 6, 5, 40), (40,), (40,)]),
    "instance norm": Case(
        lambda x, g, b: nn.instance_norm(x, g, b, 1, [2]),
        [(2, 3, "n"), (3,), (3,)],
        dtype="float32",
    ),
    "few long groups": Case(group_norm(1, 1), [(1, 2, 128, 128), (2,), (2,)], 3),
    "sum of all": Case(lambda x: op.sum(x * x), [(160, 256)], 2, "float32"),
    "long columns": Case(lambda x: op.variance(x, [0]), [(4096, 12)], 2, "float32"),
    "mean of pixels": Case(lambda x: op.mean(x, [1, 2]), [(2, "n", 7, 64)]),
    "two apart axes": Case(lambda x: op.max(x, [0, 2]), [(5, 6, 12)]),
    "integer sum": Case(lambda x: op.sum(op.astype(x, "int64"), [1]), [(3, 700)], dtype="int8"),
    "argmax": Case(lambda x: op.argmax(x, 1), [(5, 1000)], dtype="float32"),
    "max pool": Case(
        lambda x: nn.max_pool2d(nn.relu(x), 3, 2, 1, layout="NHWC"), [(2, 9, "n", 16)]
    ),
    "average pool": Case(
        lambda x: nn.avg_pool2d(x, 3, 1, 1, count_include_pad=False), [(2, 3, 6, 8)]
    ),
    "halving pool": Case(lambda x: nn.avg_pool2d(x, 2, 2), [("n", 3, 6, 24)]),
    "overlapping pool": Case(lambda x: nn.max_pool2d(x, 3, 2, 1), [(2, 3, "n", 32)]),
    "pool of a slice": Case(
        lambda x, b: nn.max_pool2d(part(x, 3, 3, 23) + b, (1, 5), 1, (0, 2)),
        [(2, 3, 2, 28), (20,)],
        dtype="float32",
    ),
    "adaptive pool": Case(lambda x: nn.adaptive_avg_pool2d(x, (3, 2), "NHWC"), [(2, 7, 8, 8)]),
}
SIZES = ({"n": 5, "m": 3}, {"n": 37, "m": 1})
