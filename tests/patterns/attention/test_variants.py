"""Wide heads, windows, steps on the scores, sinks and packed sequences, on the CPU back end."""

import functools

import numpy as np
import pytest
from tvm.relax import op

import byoc
from byoc.codegen.attention.spec import CAUSAL, EVERY_KEY, Band
from byoc.codegen.spec import to_json
from byoc.runner import Runner
from tests.support.attention import const
from tests.support.attention_variants import (
    F32,
    LOWEST,
    VARIANTS,
    guarded,
    lowered,
    positions,
    scores,
    weigh,
    window,
)
from tests.support.graphs import check_specs, let, module, only_spec
from tests.support.reference import assert_close, assert_right_values, interpret, random_inputs

SIZES = [(2, 160, 53), (3, 9, 4), (2, 0, 5)]


@pytest.mark.parametrize("name", VARIANTS)
def test_one_region_gives_the_reference(name):
    variant = VARIANTS[name]
    assert variant.features in only_spec(variant.module()).describe()
    check_specs(variant.module())
    variant.check("cpu", SIZES)


QKV = [(2, 2, 12, 8)] * 3
AHEAD = np.arange(12) - np.arange(12)[:, None]


def ahead(q, k, start=0):
    rows, columns = positions(q, k)
    return columns - (rows + const(start, "int64"))


def number(value):
    return const(value, "int64")


@pytest.mark.parametrize(
    ("kept", "band"),
    [
        (lambda q, k: window(q, k, 5), Band(-4, 0)),
        (lambda q, k: window(q, k, 12), CAUSAL),
        (lambda q, k: op.abs(ahead(q, k, 2)) < number(3), Band(0, 4)),
        (lambda q, k: op.negative(ahead(q, k)) >= number(2), Band(last=-2)),
        (lambda q, k: op.logical_not(op.abs(ahead(q, k)) > number(1)), Band(-1, 1)),
        (lambda q, k: op.triu(op.tril(op.ones([12, 12], "bool"), 3), -1), Band(-1, 3)),
        (lambda q, k: op.broadcast_to(window(q, k, 2), [2, 1, 12, 12]), Band(-1, 0)),
        (lambda q, k: const(abs(AHEAD + 1) <= 2, "bool"), Band(-3, 1)),
        (lambda q, k: op.logical_not(const(abs(AHEAD) > 2, "bool")), Band(-2, 2)),
        (lambda q, k: number(np.arange(12)) > number(np.arange(12)[:, None] - 4), Band(first=-3)),
        (lambda q, k: op.abs(ahead(q, k)) > number(1), None),
        (lambda q, k: ahead(q, k) + positions(q, k)[1] <= number(3), None),
        (lambda q, k: op.permute_dims(window(q, k, 5)), None),
        (lambda q, k: const((abs(AHEAD) <= 2) & (AHEAD != 1), "bool"), None),
        (lambda q, k: const((abs(AHEAD) <= 2) | (np.arange(12) == 0), "bool"), None),
    ],
)
def test_a_band_is_not_read(kept, band):
    mod = module(lambda q, k, v: guarded(lowered(scores(q, k), kept(q, k)), v), *QKV, dtype=F32)
    spec = only_spec(mod)
    assert (spec.reach, len(spec.masks)) == ((band, 0) if band else (EVERY_KEY, 1))
    assert_right_values(mod, "cpu")


@pytest.mark.parametrize(("keys", "is_band"), [(12, True), (9, True), (8, False), ("t", False)])
def test_a_finite_fill_makes_a_band_only_if_each_query_has_a_key(keys, is_band):
    def body(q, k):
        return weigh(lowered(scores(q, k), window(q, k, 4), LOWEST), k)

    mod = module(body, QKV[0], (2, 2, keys, 8), dtype=F32)
    assert bool(only_spec(mod).band) == is_band
    assert_right_values(mod, "cpu", [{"t": 5}])


@pytest.mark.parametrize("distances", [AHEAD, -AHEAD, abs(AHEAD), -abs(AHEAD)])
def test_constant_distances_are_computed(distances):
    def body(q, k, v, slopes):
        return weigh(scores(q, k) + slopes * const(distances, F32), v)

    mod = module(body, *QKV, (2, 1, 1), dtype=F32)
    spec = only_spec(mod)
    assert [spec.tensors[view.tensor].sizes() for view in spec.step_operands] == [(2, 1, 1)]
    assert_right_values(mod, "cpu")


def test_an_operators_bias_is_computed_too():
    def body(q, k, slopes):
        rows, columns = (op.astype(op.arange(x.ty.shape.values[1]), F32) for x in (q, k))
        bias = slopes * op.abs(columns - op.expand_dims(rows, 1))
        return op.nn.attention_bias(q, k, k, bias, causal_mask="BottomRight")

    mod = module(body, (2, "s", 2, 8), (2, "t", 2, 8), (1, 2, 1, 1), dtype=F32)
    assert "subtract + abs + multiply + add on the scores" in only_spec(mod).describe()
    assert_right_values(mod, "cpu", [{"s": 5, "t": 9}])


@pytest.mark.parametrize("count", [3, 6, 7])
def test_masks_beyond_two_become_steps(count):
    def body(q, k, v, *biases):
        return weigh(functools.reduce(op.add, biases, scores(q, k)), v)

    mod = module(body, *QKV, *[(12,)] * count, dtype=F32)
    if count == 7:
        (softmax,) = (row for row in byoc.explain(mod).regions if "nn.softmax" in row.operators)
        assert "at most 2 masks and 4 more" in softmax.notes[0]
    else:
        spec = only_spec(mod)
        assert (len(spec.step_operands), len(spec.masks)) == (count - 2, 2)
    assert_right_values(mod, "cpu")


def beside_a_sink(first, kept):
    def body(q, k, v, sinks):
        parts = [scores(q, k) * const(0.5, F32), sinks][:: -1 if first else 1]
        weights = op.nn.softmax(op.concat(parts, 3))
        return op.matmul(op.strided_slice(weights, [3], [kept], [kept + 12]), v)

    return module(body, *QKV, (2, 2, 12, 1), dtype=F32)


@pytest.mark.parametrize(("first", "kept"), [(0, 0), (0, 1), (1, 0), (1, 1)])
def test_only_the_sinks_own_weight_may_be_dropped(first, kept):
    mod = beside_a_sink(first, kept)
    assert ("sinks" in str(byoc.explain(mod))) == (first == kept)
    assert_right_values(mod, "cpu")


def test_scores_that_meet_their_own_transpose_stay_outside():
    def body(q, k, v):
        logits = scores(q, k)
        return weigh(op.tanh(logits) * op.permute_dims(logits, [0, 1, 3, 2]), v)

    mod = module(body, *QKV, dtype=F32)
    assert "cutlass.attention" not in [region.pattern for region in byoc.explain(mod).regions]
    assert_right_values(mod, "cpu")


@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_layers_share_one_survey_of_their_mask(kind):
    def body(x, mask):
        for _ in range(2):
            logits = scores(x, x)
            x = let(weigh(lowered(logits, mask, LOWEST) if kind == "bool" else logits + mask, x))
        return x

    dtype = "bool" if kind == "bool" else F32
    mod = module(body, (2, 16, "s", 8), (2, 1, "s", "s", dtype), dtype=F32)
    regions = byoc.explain(mod).regions
    assert ["bounds" in r.problem for r in regions if "attention" in r.pattern] == [True] * 2
    assert [row.pattern for row in regions if "attention" not in row.pattern] == ["cutlass.reduce"]
    x, _ = random_inputs(mod, {"s": 12})
    kept = np.array(
        [[(abs(AHEAD) < 3) & (np.arange(12) != 7)], [(AHEAD <= 0) & (np.arange(12) > 4)]]
    )
    arrays = [x, kept if kind == "bool" else np.where(kept, 0, LOWEST).astype(F32)]
    (got,) = Runner(byoc.compile(mod, "cpu"))(*arrays)
    assert_close(got, interpret(mod, arrays, {"s": 12})[0])


def test_a_bias_is_not_surveyed_where_a_causal_mask_may_hide_its_largest_value():
    def body(x, bias):
        return op.nn.attention_bias(x, x, x, bias, causal_mask="TopLeft")

    mod = module(body, (1, "s", 32, 8), (1, 1, "s", "s"), dtype=F32)
    x, _ = random_inputs(mod, {"s": 12})
    arrays = [x, np.where(np.arange(12) > 4, 0 * AHEAD, LOWEST).astype(F32)[None, None]]
    (got,) = Runner(byoc.compile(mod, "cpu"))(*arrays)
    assert_close(got, interpret(mod, arrays, {"s": 12})[0])


@pytest.mark.parametrize(("heads", "is_surveyed"), [(1, True), (4, False)])
def test_a_bias_of_each_head_is_not_surveyed(heads, is_surveyed):
    mod = module(op.nn.attention_bias, *[(16, 512, 4, 64)] * 3, (1, heads, 512, 512))
    assert ("bounds" in byoc.explain(mod).regions[-1].problem) == is_surveyed


def test_a_spec_without_variants_keeps_its_text():
    text = to_json(only_spec(module(op.nn.attention, *QKV)))
    assert text.startswith("[1,") and text.endswith('"guard":"none","tf32":false}}]')
