"""Grouped matmuls, against a product for each group. Small whole numbers make the sums exact."""

import numpy as np
import pytest
import tvm_ffi
from tvm.relax import op

import byoc
from byoc.codegen.experts import family
from byoc.codegen.experts.spec import GroupedSpec
from byoc.codegen.families import spec_from_json
from byoc.codegen.gemm.kernels import Choice, Kernel
from byoc.codegen.gemm.plan import always
from byoc.codegen.spec import to_json
from byoc.runner import Runner
from tests.support.devices import both
from tests.support.experts import edges_of, gated, grouped, picked
from tests.support.graphs import check_specs, checked_partition, let, module, only_spec, source_of


def check(runner, rows, groups, n, k, dtype="float16", transposed=True, is_gated=False):
    rng = np.random.default_rng(rows)
    x, w, scale = (rng.integers(-1, 2, s) for s in [(rows, k), (groups, n, k), (rows, 1)])
    stored = np.ascontiguousarray(w if transposed else w.mT).astype(dtype)
    for ends in edges_of(rng, rows, groups):
        parts = np.split(x.astype("float32"), ends[:-1].clip(0, rows))
        wanted = np.concatenate([a @ b.T.astype("float32") for a, b in zip(parts, w, strict=True)])
        if is_gated:
            wanted = wanted[:, : n // 2].clip(0) * scale - wanted[:, n // 2 :]
        others = [scale.astype(dtype)] * is_gated
        (got,) = runner(x.astype(dtype), stored, ends.astype("int32"), *others)
        np.testing.assert_array_equal(got.astype("float32"), wanted)


def model(rows, groups, n, k, dtype="float16", transposed=True, is_gated=False):
    weights = (groups, n, k) if transposed else (groups, k, n)
    params = [(rows, k, dtype), (*weights, dtype), (groups, "int32")]
    if is_gated:
        return module(gated, *params, (rows, 1, dtype))
    return module(lambda x, w, ends: grouped(x, w, ends, transposed), *params)


CASES = {
    "one row": (1, 5, 40, 72),
    "one group": (37, 1, 40, 72),
    "odd sizes": (90, 7, 37, 45),
    "odd width": (300, 3, 37, 72, "bfloat16"),
    "fp32": (150, 5, 40, 36, "float32"),
    "weights by columns": (700, 4, 136, 200, "bfloat16", False),
    "gated": (50, 40, 272, 136, "bfloat16", True, True),
}


@pytest.mark.parametrize("target", both("sm_90a"))
@pytest.mark.parametrize("name", CASES)
def test_values(name, target):
    mod = model(*CASES[name])
    spec = only_spec(mod)
    assert isinstance(spec, GroupedSpec)
    assert spec.products == 1 + (name == "gated")
    assert spec_from_json(to_json(spec)) == spec
    checked_partition(mod)
    check_specs(mod)
    check(Runner(byoc.compile(mod, target)), *CASES[name])


def test_open_sizes():
    mod = model("rows", "groups", 24, 16)
    assert isinstance(only_spec(mod), GroupedSpec)
    runner = Runner(byoc.compile(mod, "cpu"))
    for rows, groups in [(0, 2), (1, 1), (33, 4)]:
        check(runner, rows, groups, 24, 16)


KERNELS = [
    Kernel("swapped", 16, 64),
    Kernel("single", 64, 64),
    Kernel("pingpong", 64, 64),
    Kernel("cooperative", 256, 64),
    Kernel("multistage", 64, 32),
]


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.schedule)
def test_each_schedule_at_any_size(kernel, monkeypatch):
    def plan(spec, arch):
        return always(Choice(kernel, kernel.most_stages(spec)))

    monkeypatch.setattr(family, "plan", plan)
    runner = Runner(byoc.compile(model("rows", "groups", 272, 136, is_gated=True), "sm_90a"))
    for rows, groups in [(0, 2), (1, 3), (9, 130), (257, 1), (1000, 33), (12_000, 70)]:
        check(runner, rows, groups, 272, 136, is_gated=True)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("rows", ["sorted", "picked", "gathered"])
def test_the_kernels_compile(rows, arch):
    mods = {
        "sorted": model(*CASES["gated"]),
        "picked": module(picked, (21, 72), (5, 136, 72), (21, "int64")),
        "gathered": gathering(*GATHERED["bf16"]),
    }
    library = source_of(mods[rows], arch)
    entries = tvm_ffi.load_module(str(library.link_job(shared=True).run()))
    assert all(map(entries.implements_function, library.entries))


def gathering(rows, stored_rows, groups, n, k, dtype="float16", index="int64"):
    def main(x, index, w, ends, scale):
        return gated(let(op.take(x, index, 0, "fast")), w, ends, scale)

    params = [(stored_rows, k), (rows, index), (groups, n, k), (groups, "int32"), (rows, 1)]
    return module(main, *params, dtype=dtype)


def check_gathered(runner, rows, stored_rows, groups, n, k, dtype="float16", index="int64"):
    """The rows that are not taken are NaN."""

    def scattered(x, *others):
        places = np.random.default_rng(0).permutation(stored_rows)[:rows].astype(index)
        stored = np.full((stored_rows, k), np.nan, dtype)
        stored[places] = x
        return runner(stored, places, *others)

    check(scattered, rows, groups, n, k, dtype, is_gated=True)


GATHERED = {
    "one row": (1, 3, 5, 48, 72),
    "bf16": (300, 301, 3, 272, 136, "bfloat16", "int32"),
}


@pytest.mark.parametrize("target", [*both("sm_90a"), pytest.param("sm_80", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", GATHERED)
def test_rows_are_gathered_as_they_load(name, target):
    mod = gathering(*GATHERED[name])
    (region,) = byoc.explain(mod).regions
    assert region.operators.count("take") == 2
    assert spec_from_json(text := to_json(only_spec(mod))) == only_spec(mod)
    assert text.startswith("[4,")
    assert to_json(only_spec(model(*CASES["gated"]))).startswith("[1,")
    check_specs(mod)
    check_gathered(Runner(byoc.compile(mod, target)), *GATHERED[name])


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.schedule)
def test_each_schedule_gathers_at_any_size(kernel, monkeypatch):
    monkeypatch.setattr(
        family, "plan", lambda spec, _: always(Choice(kernel, kernel.most_stages(spec)))
    )
    mod = gathering("rows", "stored", "groups", 272, 1160)
    assert only_spec(mod).gathers_rows
    runner = Runner(byoc.compile(mod, "sm_90a"))
    for rows, groups in [(0, 2), (1, 3), (9, 130), (257, 1), (1000, 33), (12_000, 70)]:
        check_gathered(runner, rows, rows + 5, groups, 272, 1160)


def test_gathered_rows_get_a_wide_tile():
    spec = only_spec(gathering(8192, 1024, 64, 1536, 2048))
    ((_, choice),) = family.plan(spec, "sm_90a").choices
    assert choice.kernel.tile_n >= choice.kernel.tile_m >= 64


@pytest.mark.parametrize(("k", "dtype"), [(12, "float16"), (16, "float32")])
def test_other_rows_are_gathered_in_front(k, dtype):
    mod = gathering(9, 11, 3, 32, k, dtype)
    assert not only_spec(mod).gathers_rows
    check_gathered(Runner(byoc.compile(mod, "cpu")), 9, 11, 3, 32, k, dtype)


@pytest.mark.parametrize("target", both("sm_90a"))
@pytest.mark.parametrize("adds_rows", [False, True])
def test_gathered_rows_that_pick_their_groups(adds_rows, target):
    def main(x, index, w, groups):
        rows = let(op.take(x, index, 0, "fast"))
        return picked(rows, w, groups) + rows if adds_rows else picked(rows, w, groups)

    mod = module(main, ("stored", 72), (21, "int32"), (5, 72, 72), (21, "int64"))
    assert only_spec(mod).gathers_rows != adds_rows
    rng, runner = np.random.default_rng(0), Runner(byoc.compile(mod, target))
    x, w = (rng.integers(-2, 3, shape).astype("float16") for shape in [(4, 72), (5, 72, 72)])
    index, groups = rng.integers(0, 4, 21, "int32"), rng.integers(0, 5, 21)
    wanted = np.einsum("rnk,rk->rn", w[groups], x[index]) + adds_rows * x[index]
    np.testing.assert_array_equal(runner(x, index, w, groups)[0], wanted)
    for wrong in (index - 1, index + 1) if target == "cpu" else ():
        with pytest.raises((IndexError, byoc.ByocError), match="out of range"):
            runner(x, wrong, w, groups)


def test_the_tile_follows_the_rows_of_a_group():
    def tile_m(rows):
        ((_, choice),) = family.plan(only_spec(model(rows, 128, 1536, 2048)), "sm_90a").choices
        return choice.kernel.tile_m

    assert tile_m(512) <= 16 < 128 <= tile_m(65536)


@pytest.mark.parametrize("target", [*both("sm_90a"), pytest.param("sm_80", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("rows", "dtype"), [(1, "int32"), (21, "int32"), (300, "int64")])
def test_rows_that_pick_their_groups(rows, dtype, target):
    mod = module(picked, (rows, 72), (5, 136, 72), (rows, dtype))
    assert only_spec(mod).is_picked
    rng, runner = np.random.default_rng(0), Runner(byoc.compile(mod, target))
    x, w = (rng.integers(-2, 3, shape).astype("float16") for shape in [(rows, 72), (5, 136, 72)])
    groups = rng.integers(0, 5, rows, dtype)
    np.testing.assert_array_equal(runner(x, w, groups)[0], np.einsum("rnk,rk->rn", w[groups], x))
    if target == "cpu":
        with pytest.raises((IndexError, byoc.ByocError), match="out of range"):
            runner(x, w, groups + 5)


def test_ends_that_decrease_are_an_error():
    runner = Runner(byoc.compile(model(6, 3, 8, 8), "cpu"))
    x, w = np.ones((6, 8), "float16"), np.ones((3, 8, 8), "float16")
    with pytest.raises(byoc.ByocError, match="must not decrease"):
        runner(x, w, np.array([4, 2, 6], "int32"))


def test_another_look_up_keeps_its_meaning():
    mod = module(
        lambda x, w, ends: grouped(x, w, ends, mode="wrap"), (4, 8), (2, 8, 8), (2, "int32")
    )
    x, w = np.ones((4, 8), "float16"), np.arange(2, dtype="float16").repeat(64).reshape(2, 8, 8)
    (got,) = Runner(byoc.compile(mod, "cpu"))(x, w, np.array([1, 3], "int32"))
    np.testing.assert_array_equal(got[:, 0], [0, 8, 8, 0])
