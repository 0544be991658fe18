"""The attention kernels, as far as a machine without a GPU can check them."""

import itertools

import pytest
import tvm_ffi

from byoc.codegen import families
from byoc.codegen.attention.kernels import choose, kernels_for
from byoc.codegen.toolchain import compilers
from tests.support.attention import CASES, Case, Mask
from tests.support.attention_variants import VARIANTS
from tests.support.decoding import DECODING, PAGED, WRITING
from tests.support.graphs import only_spec


def library(arch, *cases):
    specs = {f"f{number}": only_spec(case.module()) for number, case in enumerate(cases)}
    return families.generate(specs, families.Settings(arch))


@pytest.mark.parametrize(
    ("arch", "name", "wanted", "absent"),
    [
        ("sm_90a", "plain", ["wgmma.mma_async", "cp.async.bulk.tensor", "setmaxnreg"], "mma.sync"),
        ("sm_80", "plain", ["cp.async.cg", "ldmatrix", "mma.sync.aligned.m16n8k16"], "wgmma"),
        ("sm_90a", "fp32", ["cp.async.cg", "mma.sync.aligned.m16n8k8"], "wgmma"),
    ],
)
def test_instructions(arch, name, wanted, absent):
    *_, kernel = library(arch, CASES[name]).kernels.values()
    ptx = compilers.ptx(kernel.source, arch)
    assert [instruction for instruction in wanted if instruction not in ptx] == []
    assert absent not in ptx


def test_masks_and_odd_sizes_compile():
    built = library("sm_90a", *map(CASES.get, ["two masks", "padding", "odd head"]))
    loaded = tvm_ffi.load_module(str(built.link_job(shared=True).run()))
    assert all(map(loaded.implements_function, built.entries))


@pytest.mark.parametrize(
    ("arch", "name", "wanted"),
    [("sm_90a", "padded window", "m64n256k16"), ("sm_80", "soft cap", "tanh.approx")],
)
def test_variants_compile(arch, name, wanted):
    *_, kernel = library(arch, VARIANTS[name]).kernels.values()
    assert wanted in compilers.ptx(kernel.source, arch)


@pytest.mark.parametrize(
    ("arch", "name", "wanted"),
    [
        ("sm_90a", "pages", "st.async"),
        ("sm_80", "cap and sinks", "tanh.approx"),
        ("sm_90a", "half split", "fence.proxy.async"),
    ],
)
def test_decoding_compiles(arch, name, wanted):
    (kernel,) = library(arch, (DECODING | PAGED | WRITING)[name]).kernels.values()
    assert wanted in compilers.ptx(kernel.source, arch)


def test_regions_of_different_lengths_share_a_kernel():
    built = library("sm_90a", Case(batch=64, queries=128), Case(batch="b", queries=512, keys="t"))
    assert (len(built.kernels), len(built.entries)) == (1, 2)


def test_the_cases_reach_every_hopper_tile():
    kernels = [choose(only_spec(case.module()), "sm_90a") for case in CASES.values()]
    tiles = {(kernel.tile_m, kernel.tile_n) for kernel in kernels if kernel.hopper}
    assert tiles >= {(64, 64), (64, 128), (128, 128), (256, 64)}


def test_the_largest_masks_fit_in_shared_memory():
    limits = {"sm_90a": 227 << 10, "sm_86": 99 << 10}
    sizes = [(128, 2), (256, 2), (512, 6)]
    for dtype, (depth, count) in itertools.product(("float16", "float32"), sizes):
        case = Case("eager", dtype, batch=64, depth=depth, masks=(Mask("bias"),) * count)
        spec = only_spec(case.module())
        assert all(choose(spec, a).shared_bytes(spec) <= limit for a, limit in limits.items())


@pytest.mark.parametrize(("heads", "on_hopper"), [(2, True), (1024, False)])
def test_many_tiny_heads_run_side_by_side_and_the_tuner_tries_both_kernels(heads, on_hopper):
    spec = only_spec(Case(batch=2, heads=heads, queries=49, keys=49, depth=32).module())
    chosen, *others = kernels_for(spec, "sm_90a")
    assert chosen == choose(spec, "sm_90a")
    assert chosen.hopper == on_hopper
    assert others and all(kernel.hopper for kernel in others)
