"""A sort of integers of a small range, with what follows from its order, against NumPy."""

import numpy as np
import pytest
import tvm_ffi
from tvm import relax
from tvm.relax import op

import byoc
from byoc.codegen.routing.spec import CountingSortSpec
from tests.support.graphs import let, module, source_of
from tests.support.routing import checked_specs, everywhere, runner, without_them


def number(value):
    return relax.const(value, "int64")


def counted(keys, first, bins):
    column = op.reshape(op.arange(first, first + bins, 1, "int64"), [bins, 1])
    return let(op.sum(op.astype(op.equal(op.expand_dims(keys, 0), column), "int32"), 1))


def sorting(low, high, bins, descending=False):
    def main(given, carried):
        keys = let(op.clip(given, low, high))
        order = let(op.argsort(keys, 0, descending, "int64"))
        ordered = let(op.gather_elements(keys, order, 0))
        counts = counted(ordered, low, bins)
        follow = op.floor_divide(order, number(3)), op.take(carried, order, 0), op.argsort(order)
        return order, ordered, *follow, counts, op.cumsum(counts, 0)

    return module(main, ("n", "int64"), ("n",))


def check(run, count, low, high, bins, descending=False):
    rng = np.random.default_rng(count)
    given, carried = rng.integers(low - 1, high + 2, count), rng.random(count).astype("float16")
    given[:2], given[count // 2 : count * 3 // 4] = [2**32, -(2**40)][:count], high
    keys = given.clip(low, high)
    order = np.argsort(-keys if descending else keys, kind="stable")
    counts = np.bincount(keys - low, minlength=bins)[:bins]
    follow = order // 3, carried[order], order.argsort()
    wanted = order, keys[order], *follow, counts, counts.cumsum()
    for got, right in zip(run(given, carried), wanted, strict=True):
        np.testing.assert_array_equal(got, right)


@everywhere
@pytest.mark.parametrize("ranges", [(0, 63, 64), (-1, 8, 9), (5, 7, 40), (0, 1023, 1024)], ids=str)
def test_all_that_follows_is_one_region(ranges, target):
    mod = sorting(*ranges)
    assert list(map(type, checked_specs(mod))) == [CountingSortSpec]
    run = runner(mod, target)
    for count in [0, 1, 33, 2500] + [8192, 135_169, 1_000_003] * (target == "sm_90a"):
        check(run, count, *ranges)


@everywhere
def test_descending(target):
    mod = sorting(2, 40, 39, descending=True)
    assert CountingSortSpec in map(type, checked_specs(mod))
    check(runner(mod, target), 1100, 2, 40, 39, descending=True)


def routed(scores, rows):
    """As a model has it: nothing but the top-k tells the range, and indices may be negative."""
    keys = let(op.reshape(op.topk(scores, 2, -1, "indices", dtype="int64"), [18]))
    order = let(op.argsort(keys, 0, dtype="int64"))
    ordered = let(op.gather_elements(keys, order, 0))
    wrapped = let(op.where(order < number(0), order + number(18), order))
    places = op.broadcast_to(op.expand_dims(wrapped, 1), [18, 3])
    unsorted = op.scatter_elements(op.zeros([18, 3], "float16"), places, rows, 0)
    masks = (op.where(ordered >= number(n), number(-1), wrapped) for n in (5, 6))
    ends = op.cumsum(op.astype(op.astype(counted(ordered, 0, 6), "float32"), "int32"), 0)
    return unsorted, ends, *(let(mask) * number(2) for mask in masks)


@everywhere
def test_the_range_follows_from_a_top_k(target):
    mod = module(routed, (9, 6), (18, 3))
    (spec,) = (spec for spec in checked_specs(mod) if isinstance(spec, CountingSortSpec))
    assert (spec.low, spec.high) == (0, 5)
    assert {"inverse", "ends"} <= {result.kind for result in spec.results}
    operators = [name for region in byoc.explain(mod).regions for name in region.operators]
    assert operators.count("where") == 1  # the mask that can hold
    assert "scatter_elements" not in operators
    inputs = [np.random.default_rng(0).random(s).astype("float16") for s in [(9, 6), (18, 3)]]
    for got, wanted in zip(runner(mod, target)(*inputs), without_them(mod)(*inputs), strict=True):
        np.testing.assert_array_equal(got, wanted)


KEYS = {
    "remainder": (lambda x: op.floor_mod(x, number(7)), (0, 6)),
    "clamped": (lambda x: op.minimum(op.maximum(x, number(-3)), number(9)), (-3, 9)),
    "quotient": (lambda x: op.floor_divide(op.clip(x, -5, 5000), number(8)), (-1, 625)),
    "either": (lambda x: op.where(x > number(0), op.clip(x, 2, 4), number(9)), (2, 9)),
    "cast": (lambda x: op.astype(op.clip(x, 0, 5), "int32"), (0, 5)),
    "wrapped": (lambda x: op.astype(op.clip(x, 2**32, 2**32 + 5), "int32"), None),
    "one end": (lambda x: op.minimum(x, number(9)), None),
    "wide": (lambda x: op.clip(x, 0, 1024), None),
    "any": (lambda x: x, None),
}


@pytest.mark.parametrize("name", KEYS)
def test_the_range_of_other_operators(name):
    keys, bounds = KEYS[name]
    mod = module(lambda x: op.argsort(keys(x)), (200, "int64"))
    sorts = [spec for spec in checked_specs(mod) if isinstance(spec, CountingSortSpec)]
    assert [(spec.low, spec.high) for spec in sorts] == [bounds] * bool(bounds)
    if bounds:
        x = np.random.default_rng(0).integers(-20, 20, 200) ** 3
        np.testing.assert_array_equal(runner(mod, "cpu")(x), without_them(mod)(x))


@pytest.mark.parametrize("first", [0, 1])
def test_counts_of_other_bins_stay_outside(first):
    def main(given):
        keys = let(op.clip(given, 0, 5))
        return op.argsort(keys), counted(keys, first, 4)

    mod, x = module(main, (50, "int64")), np.arange(50) ** 2 % 7
    assert (len(checked_specs(mod)) > 1) == bool(first)
    wanted = np.bincount(x.clip(0, 5))[first : first + 4]
    np.testing.assert_array_equal(runner(mod, "cpu")(x)[1], wanted)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_the_kernel_compiles(arch):
    library = source_of(sorting(0, 1023, 1024), arch)
    entries = tvm_ffi.load_module(str(library.link_job(shared=True).run()))
    assert all(map(entries.implements_function, library.entries))
