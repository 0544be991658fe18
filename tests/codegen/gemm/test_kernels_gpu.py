"""Every tile and every way to launch it, against the reference kernel, on ragged sizes."""

import pytest
from tvm.relax import op

from byoc.codegen.gemm.kernels import choices_for, kernels_for
from byoc.codegen.gpu import HOPPER, local_gpu
from byoc.codegen.tuning import tuner
from tests.support.cases import E4M3, linear, mm, nn, t
from tests.support.graphs import module, only_spec

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(
        local_gpu() is not None and not local_gpu().runs(HOPPER), reason="no Hopper"
    ),
]

# A body, its shapes at (M, N, K), a dtype, and the step through the list of kernels.
FORMS = {
    "residual": (lambda a, w, b, r: nn.gelu(linear(a, w) + b) + r, "mk nk n mn", "float16", 1),
    "transposed": (lambda a, w: mm(t(a), w), "km kn", "bfloat16", 3),
    "gated": (lambda a, w, u: nn.silu(linear(a, w)) * linear(a, u), "mk nk nk", "bfloat16", 4),
    "gated_by_columns": (lambda a, w, u: nn.relu(mm(a, w)) * mm(a, u), "mk kn kn", "float16", 4),
    "shared_input": (lambda a, w, u: (linear(a, w), linear(a, u)), "mk nk nk", "float16", 8),
    "fp32": (lambda a, w, r: linear(a, w) + r, "mk nk mn", "float32", 3),
    "fp32_transposed": (lambda a, w: mm(t(a), w), "km kn", "float32", 4),
    "fp8": (lambda a, w: mm(a, t(w), "bfloat16"), "mk nk", E4M3, 3),
    "int8": (lambda a, w: mm(a, t(w), "int32"), "mk nk", "int8", 7),
    "byte_output": (lambda a, w: op.astype(linear(a, w), E4M3), "mk nk", "float16", 5),
}
# Less than a wave, and several waves with a short last one.
SIZES = [{"m": 200, "n": 336, "k": 2064}, {"m": 2200, "n": 2064, "k": 528}]


@pytest.mark.parametrize("form", FORMS)
def test_every_launch_agrees_with_the_reference(form):
    body, shapes, dtype, step = FORMS[form]
    candidates = {}
    for size in SIZES:
        sized = [tuple(map(size.get, letters)) for letters in shapes.split()]
        problem = only_spec(module(body, *sized, dtype=dtype)).concrete()
        kernels = kernels_for(problem, tma=True)[::step] + kernels_for(problem, tma=False)[::step]
        candidates[problem] = [c for kernel in kernels for c in choices_for(problem, kernel)]
    results = [r for _, batch in tuner.measure(candidates, HOPPER, rounds=1) for r in batch]
    assert [f"{r.choice}: {r.failure}" for r in results if r.failure] == []
    assert len(results) == sum(map(len, candidates.values()))
