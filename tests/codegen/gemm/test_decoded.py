"""Weights that are decoded into the stages of the dense kernels."""

import numpy as np
import pytest
from tvm import relax

import byoc
from byoc.codegen.gemm.kernels import choices_for, kernels_for
from byoc.codegen.gemm.packed import staged
from byoc.runner import Runner
from tests.support.cases import linear
from tests.support.graphs import let, module, only_spec, source_of
from tests.support.packed import FORMATS


def picking(name, rows, n, k, dtype):
    """A module with a matmul for each number of rows, and its dense weight."""
    weight = FORMATS[name](np.random.default_rng(0), n, k, dtype)

    def body(*xs):
        return tuple(linear(x, let(weight.build(*map(relax.const, weight.arrays)))) for x in xs)

    return module(body, *((m, k) for m in rows), dtype=dtype), weight.dense


def assert_picks_columns(mod, rows, dense, tolerance=0, **options):
    k = dense.shape[1]
    picks = [np.arange(m) * 5 % k for m in rows]
    results = Runner(byoc.compile(mod, **options))(
        *(np.eye(k, dtype=dense.dtype)[p] for p in picks)
    )
    for got, own in zip(results, picks, strict=True):
        wanted = dense[:, own].T.astype("float32")
        np.testing.assert_allclose(got.astype("float32"), wanted, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("split", "multicast"), [(1, False), (3, False), (2, True)])
def test_each_tile_and_launch(monkeypatch, dtype, split, multicast):
    """Blocks take several tiles, whose depth their decoders cannot share evenly."""
    n, k = 4100, 416
    problem = only_spec(picking("two_a_byte", [600], n, k, dtype)[0]).gemm.concrete()
    choices = [
        choice
        for kernel in kernels_for(problem, tma=True)
        for choice in choices_for(problem, kernel)
        if staged.suits(kernel, problem) and not choice.fast_is_m
        if (choice.split, choice.multicast) == (split, multicast)
    ]
    by_rows = dict(enumerate(choices, 1100))
    assert len(by_rows) > 1
    monkeypatch.setattr(staged, "best_choice", lambda own, _: by_rows[own.m.factor])
    mod, dense = picking("two_a_byte", by_rows, n, k, dtype)
    assert_picks_columns(mod, by_rows, dense, 1e-6 * (dtype == "float32"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "dtype"), [("two_a_byte", "bfloat16"), ("awq", "float16"), ("gptq", "float32")]
)
def test_the_kernel_for_ampere(name, dtype):
    mod, dense = picking(name, [200], 75, 160, dtype)
    assert_picks_columns(mod, [200], dense, 1e-6 * (dtype == "float32"), target="sm_80")


@pytest.mark.gpu
def test_tf32_rounds_the_weights():
    mod, dense = picking("int8", [200], 75, 160, "float32")
    assert_picks_columns(mod, [200], dense, 2**-11, allow_tf32=True)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_many_rows_take_one_kernel_and_no_memory(arch):
    mod, _ = picking("gptq", [200], 72, 128, "float16")
    (name,) = source_of(mod, arch).kernels
    assert name.startswith("gemm_decoded") and not only_spec(mod).spare_bytes()
    byoc.compile(mod, arch)


def test_lanes_follow_the_words_in_memory():
    def is_across_lines(name):
        (kernel,) = source_of(
            picking(name, [200], 72, 128, "float16")[0], "sm_90a"
        ).kernels.values()
        return "kAcrossLines = true" in kernel.source

    assert [name for name in FORMATS if is_across_lines(name)] == ["gptq", "awq", "gptq_ordered"]
