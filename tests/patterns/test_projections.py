"""The projections of a decoding step: a norm in front, and gate and up in one weight."""

import pytest
from tvm.relax import op

import byoc
from byoc.codegen.families import spec_from_json
from byoc.codegen.gemm.spec import GemmSpec
from byoc.codegen.spec import to_json
from byoc.compiler import pipeline
from byoc.compiler.options import Options
from tests.support.cases import const, linear, mm, nn
from tests.support.devices import both_targets
from tests.support.graphs import checked_partition, let, module
from tests.support.reference import assert_right_values


def quotient(x):
    wide = let(op.astype(x, "float32"))
    return wide * op.rsqrt(op.mean(op.square(wide), [-1], True) + const(1e-6, "float32"))


def llama(x, g):
    return let(g * op.astype(quotient(x), str(x.ty.dtype)))


def gemma(x, g):
    scale = let(const(1, "float32") + op.astype(g, "float32"))
    return let(op.astype(quotient(x) * scale, str(x.ty.dtype)))


def qkv(x, g, *weights):
    normalised = llama(x, g)
    return tuple(linear(normalised, weight) for weight in weights)


def gpt2(x, g, b, w, bias):
    rows = op.reshape(nn.layer_norm(x, g, b, axes=[-1]), (7, 72))
    return nn.gelu(linear(rows, w) + bias)


def chunked(product):
    parts = let(op.split(product, 2, axis=-1))
    return parts[1] * nn.silu(parts[0])


def sliced(product, second=(24, 48)):
    product = let(product)
    gate, up = (op.strided_slice(product, [1], [a], [b]) for a, b in ((0, 24), second))
    return nn.silu(gate) * up


def returned_too(x, g, w):
    return (normalised := llama(x, g)), linear(normalised, w)


def one(x, g, w):
    return linear(llama(x, g), w)


def specs_of(mod):
    return list(pipeline.partitioned(mod, Options()).specs().values())


G, W = (72,), (48, 72)
# The body, its shapes and its dtype. Each is one region.
NORMED = {
    "qkv": (qkv, [(5, 1, 72), G, (700, 72), (9, 72), (9, 72)], "bfloat16"),
    "gemma": (
        lambda x, g, w: chunked(linear(gemma(x, g), w)),
        [(1, 1, 2056), (2056,), (4400, 2056)], "bfloat16",
    ),
    "layer norm": (gpt2, [(1, 7, 72), G, G, (56, 72), (56,)], "float16"),
    "residual": (lambda x, g, w: one(x, g, w) + x, [(2, 72), G, (72, 72)], "float16"),
}  # fmt: skip
HALVED = {
    "chunk": (lambda x, w: chunked(linear(x, w)), [(2, "n", 72), W]),
    "bias": (lambda x, w, b: chunked(linear(x, w) + b), [("n", 72), W, (48,)]),
    "slices": (lambda x, w: sliced(mm(x, w)), [(40, 72), (72, 48)]),
}
APART = {
    "many rows": (one, [(9, 72), G, W]),
    "open rows": (one, [("n", 72), G, W]),
    "long rows": (one, [(8, 4096), (4096,), (8, 4096)]),
    "few deep tiles": (one, [(1, 8192), (8192,), (8, 8192)]),
    "x @ w": (lambda x, g, w: mm(llama(x, g), w), [(2, 72), G, (72, 48)]),
    "returned too": (returned_too, [(2, 72), G, W]),
    "added too": (lambda x, g, w: linear(y := llama(x, g), w) + y, [(2, 72), G, (72, 72)]),
    "on both sides": (lambda x, g: linear(y := llama(x, g), y), [(8, 72), G]),
    "scale by row": (one, [(2, 72), (2, 72), W]),
    "other rows": (
        lambda x, g, w: linear(op.reshape(llama(x, g), (1, 144)), w), [(2, 72), G, (8, 144)],
    ),
    "overlapping slices": (lambda x, w: sliced(linear(x, w), (16, 40)), [(4, 72), W]),
    "unaligned bias": (lambda x, w, b: chunked(linear(x, w) + b), [(4, 72), (12, 72), (12,)]),
    "unaligned half": (lambda x, w: chunked(mm(x, w)), [(4, 72), (72, 12)]),
}  # fmt: skip


@both_targets
@pytest.mark.parametrize("name", NORMED)
def test_a_norm_joins_the_matmuls_of_a_few_rows(name, target):
    body, shapes, dtype = NORMED[name]
    mod = module(body, *shapes, dtype=dtype)
    (spec,) = specs_of(mod)
    assert spec.norm and spec_from_json(to_json(spec)) == spec
    assert not byoc.explain(mod).left_behind
    checked_partition(mod)
    assert_right_values(mod, target)


@both_targets
@pytest.mark.parametrize("name", HALVED)
def test_the_halves_of_a_product_are_a_gated_pair(name, target):
    body, shapes = HALVED[name]
    mod = module(body, *shapes)
    (spec,) = specs_of(mod)
    assert spec.products == 2 and not byoc.explain(mod).left_behind
    checked_partition(mod)
    assert_right_values(mod, target, sizes=[{"n": 1}, {"n": 7}, {"n": 50}])


@pytest.mark.parametrize("name", APART)
def test_what_cannot_join_stays_apart(name):
    body, shapes = APART[name]
    mod = module(body, *shapes)
    (gemm,) = (spec for spec in specs_of(mod) if isinstance(spec, GemmSpec))
    assert gemm.norm is None and gemm.products == 1
    assert_right_values(mod, "cpu", sizes=[{"n": 3}])


def in_windows(x, w):
    """As a vision transformer cuts an image, and without a reshape behind."""
    return linear(op.permute_dims(x, [0, 2, 1, 3, 4]), w)


@pytest.mark.parametrize(
    ("windows", "wide", "n", "batch"),
    [(3, 7, 256, 1), (3, 40, 256, 72), (1, 7, 16, 1), (3, 7, 16, 72)],
)
def test_many_short_runs_of_rows_are_copied_into_one(windows, wide, n, batch):
    mod = module(in_windows, (windows, 8, windows, wide, 16), (n, 16))
    specs = pipeline.partitioned(mod, Options()).specs().values()
    assert [spec.batch.factor for spec in specs if isinstance(spec, GemmSpec)] == [batch]
    assert_right_values(mod, "cpu")
