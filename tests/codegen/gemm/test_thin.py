"""The kernel for a few rows: when it is chosen, its records, and its values at every launch."""

from dataclasses import replace

import pytest

from byoc.codegen.family import choice_to_json
from byoc.codegen.gemm import thin
from byoc.codegen.gemm.plan import plan
from byoc.codegen.gemm.tuning import MatmulTuning
from byoc.codegen.gpu import HOPPER, local_gpu
from byoc.codegen.tuning import tuner
from tests.support.cases import linear, mm, nn
from tests.support.graphs import module, only_spec

# A body, its shapes, a dtype and M.
FORMS = {
    "residual": (lambda a, w, b, r: nn.gelu(linear(a, w) + b) + r, "mk nk n mn", "float16", 13),
    "gated": (lambda a, w, u: nn.silu(linear(a, w)) * linear(a, u), "mk nk nk", "bfloat16", 3),
    "shared_input": (lambda a, *ws: tuple(linear(a, w) for w in ws), "mk nk sk sk", "float16", 1),
}


def limits_of_thin(spec, **options):
    choices = plan(spec, HOPPER, **options).choices
    return [limit for limit, choice in choices if isinstance(choice, thin.ThinChoice)]


@pytest.mark.parametrize(
    ("body", "a", "w", "limits"),
    [
        (linear, (16, 64), (40, 64), [None]),
        (linear, ("n", 64), (40, 64), [16]),
        (linear, (17, 64), (40, 64), []),
        (linear, (4, 60), (40, 60), []),
        (linear, (4, 64), ("n", 64), []),
        (linear, (4, 64), (40000, 64), [None]),
        (linear, (16, 64), (40000, 64), []),
        (linear, (1, 16384), (256, 16384), []),
        (mm, (4, 64), (64, 40), []),
    ],
)
def test_it_is_chosen_for_a_few_aligned_rows(body, a, w, limits):
    assert limits_of_thin(only_spec(module(body, a, w)), plain=True) == limits


def test_a_record_is_taken_only_where_it_is_right():
    tuning, problem = MatmulTuning(), only_spec(module(linear, (9, 64), (40, 64))).concrete()
    for choice in tuning.candidates(problem, HOPPER):
        assert tuning.stored(problem, HOPPER, choice_to_json(choice)) == choice
    first = tuning.candidates(problem, HOPPER)[0]
    for wrong in ({"stages": 5}, {"stages": 1}, {"kernel": replace(first.kernel, tile_m=8)}):
        assert tuning.stored(problem, HOPPER, choice_to_json(replace(first, **wrong))) is None
    # A convolution of the same sizes reads the same record.
    assert limits_of_thin(problem, tuned=lambda _: first) == []


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_every_launch_agrees_with_the_reference(form):
    body, shapes, dtype, m = FORMS[form]
    arch = HOPPER if local_gpu().runs(HOPPER) and form != "gated" else "sm_80"
    size = {"m": m, "n": 9001, "s": 7, "k": 2120}
    sized = [tuple(map(size.get, letters)) for letters in shapes.split()]
    problem = only_spec(module(body, *sized, dtype=dtype)).concrete()
    choices = thin.ranked_choices(problem, arch)
    results = [r for _, batch in tuner.measure({problem: choices}, arch, rounds=1) for r in batch]
    assert [f"{r.choice}: {r.failure}" for r in results if r.failure] == []
    assert len(results) == len(choices)
