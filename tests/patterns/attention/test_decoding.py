"""Few queries over a cache: what is recognised, and its values on the NumPy back end."""

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import byoc
from byoc.codegen.attention.decoding import DecodeKernel
from byoc.codegen.attention.plan import candidates, plan
from byoc.codegen.families import spec_from_json
from byoc.codegen.spec import to_json
from byoc.compiler import pipeline
from byoc.compiler.options import Options
from byoc.runner import Runner
from tests.support.attention import CASES
from tests.support.attention_variants import Variant, operator
from tests.support.decoding import (
    COUNTING,
    DECODING,
    PAGED,
    WRITING,
    at_any_row,
    half_split,
    in_pages,
    pools,
    shuffled,
    static_cache,
    step,
    writing,
    written_step,
)
from tests.support.graphs import check_specs, let, module, only_spec
from tests.support.reference import assert_close, interpret, random_inputs

STEPS = DECODING | PAGED


@pytest.mark.parametrize("name", STEPS)
def test_a_group_shares_its_keys(name):
    variant = STEPS[name]
    spec = only_spec(variant.module())
    assert variant.features in spec.describe()
    assert spec.group == variant.shapes[0][1] // 2
    assert all(isinstance(candidates(spec, a)[0], DecodeKernel) for a in ("sm_80", "sm_90a"))
    variant.check("cpu", [(3, 1, 37), (1, 1, 1)])


def test_symbolic_queries_choose_their_kernel_at_run_time():
    (limit, few), (_, many) = plan(only_spec(CASES["plain"].module()), "sm_90a", None).kernels
    assert (limit, type(few), many.hopper) == (16, DecodeKernel, True)


def test_a_stored_region_keeps_its_pages():
    check_specs(mod := PAGED["pages"].module())
    assert spec_from_json(to_json(spec := only_spec(mod))) == spec


@pytest.mark.parametrize("shapes", [pools(24, "int32"), pools(16, "int32", queries=17)])
def test_pages_that_no_kernel_reads_are_gathered_first(shapes):
    variant = Variant(in_pages, shapes, "", prepare=shuffled)
    assert only_spec(variant.module()).pages is None
    variant.check("cpu", [(2, 1, 3)])


@pytest.mark.parametrize("index", [-1, 90, 1 << 32])
def test_every_page_index_is_checked(index):
    mod = PAGED["long indices"].module()
    arrays = random_inputs(mod, {"b": 2, "t": 3})
    shuffled(arrays, np.random.default_rng(0))
    arrays[3][1, 2] = index
    with pytest.raises(IndexError, match="index of a page"):
        Runner(byoc.compile(mod, "cpu"))(*arrays)


def _specs(mod):
    return list(pipeline.partitioned(mod, Options()).specs().values())


@pytest.mark.parametrize("name", WRITING)
def test_rotary_and_the_write_join_attention(name):
    variant = WRITING[name]
    (spec,) = _specs(mod := variant.module())
    assert variant.features in spec.describe()
    assert spec_from_json(to_json(spec)) == spec
    check_specs(mod)
    variant.check("cpu", [(3, 1, 37), (1, 1, 1)])


def test_a_counter_goes_with_the_first_group():
    assert len(_specs(COUNTING.module())) == 1
    COUNTING.check("cpu", [(3, 1, 37)])


@pytest.mark.parametrize("index", [-6, 5])
def test_a_joined_write_checks_its_index(index):
    mod = module(writing(half_split), *written_step(16, 2, 16), dtype="float16")
    at_any_row(arrays := random_inputs(mod, {"b": 2, "t": 5}), np.random.default_rng(0))
    arrays[-1][1] = index
    with pytest.raises(IndexError, match="out of range"):
        Runner(byoc.compile(mod, "cpu"))(*arrays)


def _read_earlier(q, k, v, kept):
    q = let(op.tanh(q))
    earlier = let(op.matmul(q, op.permute_dims(k, [0, 1, 3, 2])))
    return relax.Tuple([static_cache(q, k, v, kept), earlier])


def _whole_cache(q, k, v, kept):
    return static_cache(q, let(op.tanh(k)), v, kept)


def _other_order(q, k, v, kept):
    return static_cache(let(op.permute_dims(op.tanh(q), [1, 0, 2, 3])), k, v, kept)


@pytest.mark.parametrize("body", [_read_earlier, _whole_cache, _other_order])
def test_steps_that_cannot_join_keep_their_launch(body):
    shapes = [(2, *shape[1:]) for shape in (*step(16, 1), ("b", 1, 1, "t", "bool"))]
    variant = Variant(body, shapes, "")
    assert not any(getattr(spec, "prologue", None) for spec in _specs(variant.module()))
    variant.check("cpu", [(2, 1, 9)])


def test_the_lengths_of_k_and_v_are_compared_at_run_time():
    mod = module(operator(), (1, 1, 4, 64), (1, "t", 2, 64), (1, "s", 2, 64), dtype="float16")
    assert only_spec(mod).group == 2
    runner = Runner(byoc.compile(mod, "cpu"))
    arrays = random_inputs(mod, sizes := {"s": 9, "t": 9})
    assert_close(runner(*arrays)[0], interpret(mod, arrays, sizes)[0])
    with pytest.raises(byoc.ByocError, match="9 and 8"):
        runner(*random_inputs(mod, {"s": 8, "t": 9}))
