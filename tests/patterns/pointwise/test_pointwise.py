"""What the pointwise and the reducing entry take, and the values of their kernels."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op
from tvm.relax.op import nn

import byoc
from byoc.codegen.pointwise.spec import PointwiseSpec
from byoc.codegen.toolchain import compilers
from byoc.patterns import remove_patterns
from tests.support import verdicts
from tests.support.chains import ChainGraph
from tests.support.edges import assert_same, edge_values, run
from tests.support.graphs import (
    check_specs,
    checked_partition,
    let,
    module,
    only_spec,
    operators,
    source_of,
)
from tests.support.pointwise import CASES, SIZES, as_if_large, part
from tests.support.reference import assert_right_values
from tests.support.rewriting import patterns_of
from tests.support.simulator import simulating


@pytest.mark.parametrize("name", CASES)
def test_few_kernels_take_all_of_it(name):
    mod = CASES[name].module()
    assert set(operators(checked_partition(mod)["main"])) <= {"cumsum"}
    assert len(patterns_of(mod)) == CASES[name].kernels
    check_specs(mod)
    assert_right_values(mod, "cpu", SIZES)


@pytest.mark.sweep(
    name=[
        "queries and keys",
        "to channels last",
        "short odd runs",
        "long odd runs",
        "shared tables",
        "embedding",
        "softmax down columns",
        "open softmax",
        "odd softmax",
        "group norm",
        "overlapping pool",
        "pool of a slice",
    ]
)
def test_the_cuda_source_on_the_cpu(name):
    with simulating(PointwiseSpec), as_if_large():
        assert_right_values(CASES[name].module(), "cpu", SIZES)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("schedules", [nullcontext, as_if_large])
def test_values_on_the_gpu(name, schedules):
    with schedules():
        assert_right_values(CASES[name].module(), None, SIZES)


def test_chains_of_views_keep_their_values():
    assert sum(verdicts.check(ChainGraph(seed), "cpu") > 0 for seed in range(20)) >= 15


@pytest.fixture(params=["cpu", "simulator", pytest.param(None, marks=pytest.mark.gpu)])
def target(request):
    with simulating(PointwiseSpec) if request.param == "simulator" else nullcontext():
        yield request.param and "cpu"


def test_what_is_only_moved_keeps_its_bits(target):
    x = np.arange(256, dtype="uint8").view("float8_e5m2").reshape(16, 16)
    (got,) = run(lambda x: op.concat([op.permute_dims(x), op.flip(x, 1)], 0), target, x)
    np.testing.assert_array_equal(
        got.view("uint8"), np.concatenate([x.T, x[:, ::-1]]).view("uint8")
    )


def test_the_first_extreme_or_nan_is_found(target):
    values = edge_values("float16")
    x = np.stack([values[::-1], np.nan_to_num(values), np.full_like(values, -np.inf)])
    assert_same(*run(lambda x: op.argmax(x, 1), target, x), np.argmax(x, 1))


def test_what_follows_an_empty_row_still_reads_its_operands(target):
    x, b = np.zeros((3, 0), "float32"), np.float32([1, 2, 3])
    assert_same(*run(lambda x, b: op.sum(x, [1]) + b, target, x, b), b)


def test_an_empty_window_sums_to_zero(target):
    x = np.zeros((0, 8, 2), "float32")
    assert_same(*run(lambda x: op.sum(x, [0, 2]), target, x), np.zeros(8, "float32"))


def test_a_look_up_beside_other_parts_checks_only_its_own_indices():
    def body(table, rows):
        return op.concat([table, op.take(table, rows - relax.const(1, "int64"), 0)], 0)

    table = np.arange(16, dtype="float32").reshape(2, 8)
    with simulating(PointwiseSpec):
        assert_same(*run(body, "cpu", table, np.array([2, 1])), table[[0, 1, 1, 0]])
        with pytest.raises(
            IndexError, match="take: an index is out of range for axis 0, of size 2"
        ):
            run(body, "cpu", table, np.array([2, 3]))


@pytest.mark.parametrize(
    ("name", "arch", "loads"),
    [("rotary", "sm_90a", 5), ("group norm, channels last", "sm_80", None)],
)
def test_the_kernels_compile(name, arch, loads):
    (kernel,) = source_of(CASES[name].module(), arch).kernels.values()
    ptx = compilers.ptx(kernel.source, arch)
    assert ".local" not in ptx
    if loads:  # in each of the two kernels of open sizes
        assert re.findall(r"ld\.global\.(\w+)", ptx) == ["v4"] * 2 * loads


@pytest.mark.parametrize("name", ["short odd runs", "long odd runs", "odd tokens"])
def test_odd_runs_are_stored_in_vectors(name):
    (kernel,) = source_of(CASES[name].module(), "sm_90a").kernels.values()
    assert set(re.findall(r"st\.global\.(\w+)", compilers.ptx(kernel.source, "sm_90a"))) == {"v4"}


@pytest.mark.parametrize("name", ["halving pool", "odd softmax"])
def test_windows_and_odd_rows_are_read_in_vectors(name):
    with as_if_large():
        (kernel,) = source_of(CASES[name].module(), "sm_90a").kernels.values()
    assert "ld.global.v4" in compilers.ptx(kernel.source, "sm_90a")


@pytest.mark.parametrize(("length", "places"), [(1024, []), (32768, ["128"])])
def test_only_a_large_block_fetches_for_a_later_one(length, places):
    (kernel,) = source_of(module(nn.softmax, (2048, length)), "sm_90a").kernels.values()
    assert re.findall(r"\+ (\d+) < Index\(2048\)\) byoc::prefetch", kernel.source) == places


def test_layers_that_differ_in_the_sign_of_a_zero_share_no_kernel():
    def body(x, y):
        return x * relax.const(0.0, "float32"), y * relax.const(-0.0, "float32")

    signs = map(np.signbit, run(body, "cpu", *np.ones((2, 1), "float32")))
    assert [bool(sign[0]) for sign in signs] == [False, True]


def test_large_tensors_are_indexed_in_64_bits():
    def types(rows):
        mod = module(lambda x: op.permute_dims(x), (rows, 1 << 16))
        (kernel,) = source_of(mod, "sm_90a").kernels.values()
        return re.findall(r"run<(\w+)>", kernel.source)

    assert [types(rows) for rows in (1 << 14, 1 << 15)] == [["uint32_t"], ["uint64_t"]]
    assert types("n") == ["uint32_t", "uint64_t"]


def test_costly_steps_are_not_repeated_over_a_large_broadcast():
    def kernels(rows):
        return patterns_of(module(lambda x, a: x * op.power(a, a), (rows, 4096), (4096,)))

    assert (len(kernels(8)), len(kernels(8192))) == (1, 2)


def test_a_slice_demands_only_what_it_reads():
    spec = only_spec(module(lambda x: -part(x, 0, 0, 2), (1000, 8)))
    assert spec.demand().bytes == 2 * (2 * 8 * 2)


def test_views_constants_and_small_work_on_weights_get_no_region():
    def body(x, w, scale):
        ramp = op.astype(op.arange(0, 8, 1, "int64"), "float16")
        return op.reshape(op.cumsum(op.matmul(x, w * scale) + op.exp(ramp), 0), [32])

    assert patterns_of(module(body, (4, 8), (8, 8), (8,))) == ["matmul"]


def test_moves_that_cancel_are_one_copy():
    mod = module(lambda x: op.split(op.concat([x, x], 1), 2, 1)[1], (4, 8))
    assert operators(checked_partition(mod)["main"]) == []
    assert patterns_of(mod) == ["pointwise"]
    assert_right_values(mod, "cpu")


def test_a_view_that_a_matmul_reads_through_is_still_a_region_for_others():
    mod = module(
        lambda x, w: (op.matmul(turned := let(op.permute_dims(x)), w), turned), (8, 4), (8, 8)
    )
    assert sorted(patterns_of(mod)) == ["matmul", "pointwise"]
    assert_right_values(mod, "cpu")


def test_without_its_entry_a_reduction_stays_with_tvm():
    remove_patterns(["cutlass.reduce"])
    mod = module(lambda x: op.exp(op.sum(x * x, [1])), (4, 8), dtype="float32")
    assert operators(checked_partition(mod)["main"]) == ["sum"]
    assert_right_values(mod, "cpu")


@pytest.mark.parametrize(
    ("body", "shape", "reason"),
    [
        (op.exp, (4, "float64"), "no kernel takes .* float64"),
        (lambda x: op.mean(x, [0]), (4, 2, "int32"), "no kernel computes mean of int32"),
        (lambda x: op.strided_slice(x, [0], [-2], [9]), ("n",), "starts at an open place"),
        (lambda x: nn.adaptive_avg_pool1d(x, 3), (1, 2, "n"), "open, unequal sizes"),
    ],
)
def test_what_is_left_has_a_reason(body, shape, reason):
    (row,) = byoc.explain(module(body, shape)).left_behind
    assert re.search(reason, row.reason)


@pytest.mark.parametrize("seed", [20016, 20018])
def test_a_stored_region_keeps_the_spelling_of_its_open_sizes(seed):
    mod = ChainGraph(seed).mod
    checked_partition(mod)
    check_specs(mod)
