"""A top-k of short rows, against a stable sort in Python and against TVM's own kernels."""

import math

import numpy as np
import pytest
import tvm_ffi
from tvm.relax import op

import byoc
from byoc.codegen.routing.spec import TopKSpec
from tests.support.graphs import let, module, source_of
from tests.support.routing import checked_specs, everywhere, runner, without_them


def top(x, k, largest=True, dtype="int64"):
    both = let(op.topk(x, k, -1, "both", largest, dtype))
    return let(both[0]), let(both[1])


def scores(shape, dtype):
    """With many ties, and the ends of the type."""
    special = (
        [-(2**31), 2**31 - 1] if dtype == "int32" else [np.nan, -np.nan, np.inf, -np.inf, -0.0]
    )
    pool = np.array([*special, *range(-3, 4)]).astype(dtype)
    x = np.random.default_rng(shape[0]).choice(pool, shape)
    rows = x.reshape(-1, shape[-1])
    rows[: len(pool)] = pool[: len(rows), None]
    return x


def stable_order(x, largest):
    def of_row(row):
        keys = [(math.isnan(value), 0 if math.isnan(value) else value) for value in row]
        return sorted(range(len(row)), key=keys.__getitem__, reverse=largest)

    rows = x.astype("float64").reshape(-1, x.shape[-1]).tolist()
    return np.array(list(map(of_row, rows)), "int64").reshape(x.shape)


@everywhere
@pytest.mark.parametrize(
    ("shape", "k", "largest", "dtype"),
    [
        ((30, 64), 8, True, "float32"),
        ((5, 6, 3), 3, False, "bfloat16"),
        ((21, 77), 70, False, "int32"),
        ((15, 1024), 1, True, "float16"),
    ],
)
def test_ties_and_nans(shape, k, largest, dtype, target):
    mod = module(lambda x: top(x, k, largest, "int32"), ("rows", *shape[1:], dtype))
    assert list(map(type, checked_specs(mod))) == [TopKSpec]
    run = runner(mod, target)
    for x in (scores(shape, dtype), np.zeros((0, *shape[1:]), dtype)):
        values, indices = run(x)
        order = stable_order(x, largest)[..., :k]
        np.testing.assert_array_equal(indices, order)
        wanted = np.take_along_axis(x, order, -1).astype("float64")
        np.testing.assert_array_equal(values.astype("float64"), wanted)
        np.testing.assert_array_equal(
            np.signbit(values) & (wanted == 0), np.signbit(wanted) & (wanted == 0)
        )


def router(x, shares=None):
    chances = let(op.nn.softmax(op.astype(x, "float32")))
    values, indices = top(chances, 4)
    total = let(op.sum(values, -1, keepdims=True))
    weights = op.astype(values / total, "float16")
    return weights, indices, *{"chances": [chances], "total": [total]}.get(shares, [])


def check_router(mod, target):
    x = np.random.default_rng(0).integers(-8, 8, (9, 60)).astype("float16")
    x[1, 5], x[2, 7], x[3, 2:], x[4], x[5, 40] = np.nan, np.inf, -np.inf, -np.inf, 500
    for got, wanted in zip(runner(mod, target)(x), without_them(mod)(x), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-3 * (got.dtype.kind == "f"))


@everywhere
def test_a_router_is_one_region(target):
    mod = module(lambda x: router(x), (9, 60))
    (spec,) = checked_specs(mod)
    assert spec.softmax
    assert spec.normalised
    check_router(mod, target)


@pytest.mark.parametrize("shares", ["chances", "total"])
def test_a_step_that_others_read_stays_outside(shares):
    mod = module(lambda x: router(x, shares), (9, 60))
    (spec,) = (spec for spec in checked_specs(mod) if isinstance(spec, TopKSpec))
    assert (spec.softmax, spec.normalised) == (shares != "chances", shares != "total")
    check_router(mod, "cpu")


@pytest.mark.parametrize("kind", ["values", "indices"])
def test_one_result_alone(kind):
    mod, x = module(lambda x: op.topk(x, 2, -1, kind), (20, 5)), scores((20, 5), "float16")
    assert list(map(type, checked_specs(mod))) == [TopKSpec]
    np.testing.assert_array_equal(runner(mod, "simulator")(x), without_them(mod)(x))


@pytest.mark.parametrize(("first", "step"), [(1, 1), (0, 2)])
def test_other_columns_are_cut_from_the_whole_order(first, step):
    mod = module(lambda x: op.strided_slice(op.argsort(x), [1], [first], [4], [step]), (20, 5))
    x = scores((20, 5), "float16")
    (got,) = runner(mod, "cpu")(x)
    np.testing.assert_array_equal(got, stable_order(x, False)[:, first:4:step])


@pytest.mark.parametrize(("shape", "axis"), [((2, 1025), 1), ((2, "n"), 1), ((8, 8), 0)])
def test_other_sorts_are_left(shape, axis):
    assert not byoc.explain(module(lambda x: op.argsort(x, axis), shape)).regions


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_the_kernel_compiles(arch):
    library = source_of(module(lambda x: router(x), ("rows", 60)), arch)
    entries = tvm_ffi.load_module(str(library.link_job(shared=True).run()))
    assert all(map(entries.implements_function, library.entries))
