"""Grouped matmuls of packed weights, against a product with each group's dense weights."""

import contextlib

import numpy as np
import pytest
import tvm_ffi
from tvm import relax
from tvm.relax import op

import byoc
from byoc.codegen.experts.packed import PackedGroupsSpec
from byoc.codegen.families import spec_from_json
from byoc.codegen.spec import to_json
from byoc.compiler import pipeline
from byoc.compiler.options import Options
from byoc.runner import Runner
from tests.support.experts import edges_of, gated, grouped, picked
from tests.support.graphs import checked_partition, let, module, only_spec, source_of
from tests.support.packed import FORMATS
from tests.support.simulator import simulating

GPU = pytest.param(None, marks=pytest.mark.gpu)


@contextlib.contextmanager
def runner_of(mod, target):
    with simulating(PackedGroupsSpec) if target == "simulated" else contextlib.nullcontext():
        yield Runner(byoc.compile(mod, target and "cpu"))


def experts(name, groups, n, k, dtype, transposed=True):
    """A function that builds the weights of constants, and those as (groups, N, K)."""
    weight = FORMATS[name](np.random.default_rng(0), groups * n, k, dtype)

    def build():
        whole = op.reshape(weight.build(*map(relax.const, weight.arrays)), (groups, n, k))
        return let(whole if transposed else op.permute_dims(whole, [0, 2, 1]))

    return build, weight.dense.reshape(groups, n, k).astype("float64")


def assert_rounded(got, wanted, dtype):
    tolerance = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}[dtype]
    scale = np.abs(wanted).max(initial=0)
    np.testing.assert_allclose(got.astype("float64"), wanted, rtol=0, atol=tolerance * scale)


def sorted_rows(name, rows, groups, n, k, dtype, form="plain"):
    build, dense = experts(name, groups, n, k, dtype, form != "by columns")

    def body(x, ends, scale):
        if form == "gated":
            return gated(x, build(), ends, scale)
        return grouped(x, build(), ends, form != "by columns") * scale

    return module(body, (rows, k, dtype), (groups, "int32"), (rows, 1, dtype)), dense


def check(runner, rows, dense, dtype, form="plain"):
    rng, (groups, n, k) = np.random.default_rng(rows), dense.shape
    x, scale = (rng.normal(size=(rows, width)).astype(dtype) for width in (k, 1))
    for ends in edges_of(rng, rows, groups):
        (got,) = runner(x, ends.astype("int32"), scale)
        parts = np.split(x.astype("float64"), ends[:-1].clip(0, rows))
        y = np.concatenate([a @ w.T for a, w in zip(parts, dense, strict=True)])
        by = scale.astype("float64")
        wanted = y[:, : n // 2].clip(0) * by - y[:, n // 2 :] if form == "gated" else y * by
        assert_rounded(got, wanted, dtype)


FEW = [
    ("two_a_byte", 21, 3, 37, 96, "float16", "plain"),
    ("gptq", 9, 35, 16, 64, "bfloat16", "gated"),
    ("int8", 7, 2, 20, 40, "float32", "by columns"),
]
OTHERS = [(name, 11, 4, 24, 96, "float16", "gated") for name in FORMATS]


@pytest.mark.parametrize(
    ("target", "case"),
    [
        *(("simulated", case) for case in FEW),
        *(("cpu", case) for case in FEW + OTHERS),
        *(pytest.param(None, case, marks=pytest.mark.gpu) for case in FEW + OTHERS),
    ],
)
def test_few_rows_decode_in_registers(target, case):
    mod, dense = sorted_rows(*case)
    spec = only_spec(mod)
    assert isinstance(spec, PackedGroupsSpec) and not spec.takes_many_rows
    assert spec.gemm.products == 1 + (case[-1] == "gated")
    assert spec_from_json(to_json(spec)) == spec
    checked_partition(mod)
    with runner_of(mod, target) as runner:
        check(runner, case[1], dense, *case[-2:])


@pytest.mark.parametrize("target", ["cpu", GPU])
def test_open_rows_take_both_ways(target):
    mod, dense = sorted_rows("two_a_byte", "rows", 4, 48, 96, "bfloat16", "gated")
    assert only_spec(mod).few_rows == 64
    with runner_of(mod, target) as runner:
        for rows in (0, 1, 17, 64, 65, 700):
            check(runner, rows, dense, "bfloat16", "gated")


@pytest.mark.parametrize("target", ["cpu", "simulated", GPU])
def test_rows_that_pick_their_groups_are_always_few(target):
    build, dense = experts("two_a_byte", 5, 40, 64, "float16")
    mod = module(lambda x, groups: picked(x, build(), groups), ("rows", 64), ("rows", "int64"))
    assert not only_spec(mod).takes_many_rows
    rng = np.random.default_rng(0)
    x, groups = rng.normal(size=(7, 64)).astype("float16"), rng.integers(0, 5, 7)
    with runner_of(mod, target) as runner:
        assert_rounded(runner(x, groups)[0], np.einsum("rnk,rk->rn", dense[groups], x), "float16")
        if target:
            with pytest.raises(Exception, match=r"out of range|stopped itself"):
                runner(x, groups + 3)


def test_constants_stay_packed():
    mod, _ = sorted_rows("two_a_byte", 500, 4, 64, 256, "float16")
    prepared = pipeline.prepared(pipeline.partitioned(mod, Options()))
    own = (f for f in prepared.functions.values() if "Codegen" not in f.attrs)
    assert not any(", 256), dtype" in f.script().replace("(500, 256)", "") for f in own)


def test_without_the_packed_entry_the_weights_are_dense():
    mod, _ = sorted_rows(*FEW[0])
    with byoc.patterns.scope():
        byoc.patterns.remove_patterns(["cutlass.matmul_packed"])
        assert not isinstance(only_spec(mod), PackedGroupsSpec)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_the_kernels_compile(arch):
    mod, _ = sorted_rows("two_a_byte", "rows" if arch == "sm_90a" else 9, 4, 48, 96, "bfloat16")
    library = source_of(mod, arch)
    entries = tvm_ffi.load_module(str(library.link_job(shared=True).run()))
    assert all(map(entries.implements_function, library.entries))
