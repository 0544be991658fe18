"""Wide and long graphs. scripts/bench_growth.py times them; here the work is counted."""

import re
from unittest import mock

import numpy as np
import pytest
from tvm import relax, tirx
from tvm.relax import op

import byoc
from byoc.patterns.gemm import entries
from byoc.remainder import pipeline, tvm_kernels
from byoc.remainder.inlining import MOST_TERMS, Growth
from byoc.runner import Runner
from examples.models.growing import GROWING
from tests.support import verdicts
from tests.support.devices import both_targets
from tests.support.graphs import cuda_of, module
from tests.support.reference import assert_right_values

GPU = tvm_kernels.cuda_target("sm_90a")


@both_targets
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("concat_of_matmuls", 12),
        ("stack_of_matmuls", 70),
        ("sum_of_matmuls", 30),
        ("parts_of_a_split", 20),
        ("diamonds_left_to_tvm", 20),
        ("views", 20),
    ],
)
def test_values(name, count, target):
    with verdicts.first_choices():
        assert_right_values(GROWING[name](count), target, tolerance=1e-4)


def test_a_kernel_that_reads_several_tuples_builds_every_time():
    # What went wrong depended on the addresses of the variables.
    for count in range(9, 15):
        verdicts.check_cuda(GROWING["concat_of_matmuls"](count), whole=False)


def test_the_work_for_each_matmul_of_a_sum_is_bounded():
    def steps_lowered(count):
        with mock.patch.object(entries, "lower_matmuls", wraps=entries.lower_matmuls) as lower:
            byoc.explain(GROWING["sum_of_matmuls"](count))
        return sum(len(call.args[0].core) for call in lower.call_args_list)

    assert 100 < steps_lowered(100) < 30 * 100


@pytest.mark.parametrize("name", ["diamonds_left_to_tvm", "views", "steps_left_to_tvm"])
def test_no_kernel_grows_without_bound(name):
    fused = pipeline.fused(pipeline.lowered(GROWING[name](100), GPU), GPU)
    kernels = {v.name_hint: f for v, f in fused.functions_items() if isinstance(f, tirx.PrimFunc)}
    assert not any(Growth(kernel).bulks()[0].is_too_large for kernel in kernels.values())
    assert 1 < fused["main"].script().count("call_tir") < 50


def test_diamonds_that_come_fused_are_not_inlined():
    steps = relax.transform.LegalizeOps(), relax.transform.AnnotateTIROpPattern()
    steps += relax.transform.FuseOps(), relax.transform.FuseTIR()
    mod = pipeline.run(steps, GROWING["diamonds_left_to_tvm"](12), GPU)
    assert pipeline.to_kernels(mod, GPU).script().count("T.sin(") == 12


def test_no_kernel_takes_all_the_parts_of_a_wide_concat():
    mod = module(lambda *parts: op.concat(parts), *[(1, 8)] * 140)
    with mock.patch.object(tvm_kernels, "_with_machine_code"):
        heads = re.findall(r"__global__ .*", cuda_of(mod))
    # CUDA has 4 KB for a kernel's parameters.
    assert 50 < max(head.count(",") for head in heads) <= MOST_TERMS < 4096 // 8


def test_a_chain_longer_than_pythons_stack():
    assert_right_values(GROWING["aliases"](1100), "cpu")


def test_branches_nested_deeper_than_pythons_stack():
    x, flag = (relax.Var("x", relax.TensorType(*ty)) for ty in (([2, 2], "float32"), ([], "bool")))
    builder, result = relax.BlockBuilder(), op.matmul(x, x)
    with builder.function("main", [x, flag]):
        for _ in range(200):
            result = relax.If(flag, x, result)
        builder.emit_func_output(result)
    (got,) = Runner(byoc.compile(builder.get(), "cpu"))(np.ones((2, 2), "float32"), np.array(False))
    assert got.tolist() == [[2, 2], [2, 2]]
