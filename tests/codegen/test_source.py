"""The generated code, as far as a machine without a GPU can check it."""

import subprocess

import numpy as np
import pytest
import tvm
import tvm_ffi

from byoc.codegen import families
from byoc.codegen.gemm.emit import kernel_code
from byoc.codegen.gemm.kernels import Kernel
from byoc.codegen.gemm.plan import plan
from byoc.codegen.gpu import HOPPER
from byoc.codegen.spec import to_json
from byoc.codegen.toolchain import compilers
from tests.support.cases import CASES, linear, product
from tests.support.graphs import module, only_spec


def library(arch, **modules):
    specs = {name: only_spec(mod) for name, mod in modules.items()}
    return families.generate(specs, families.Settings(arch))


@pytest.mark.parametrize(
    ("arch", "name", "wanted", "absent"),
    [
        ("sm_90a", "2d", ["wgmma.mma_async", "cp.async.bulk.tensor", "mbarrier"], "mma.sync"),
        ("sm_80", "2d", ["cp.async.cg", "ldmatrix", "mma.sync.aligned.m16n8k16"], "wgmma"),
        ("sm_90a", "unaligned", ["cp.async.cg", "mma.sync"], "wgmma"),
    ],
)
def test_instructions(arch, name, wanted, absent):
    (kernel,) = library(arch, f=CASES[name].module()).kernels.values()
    ptx = compilers.ptx(kernel.source, arch)
    assert [instruction for instruction in wanted if instruction not in ptx] == []
    assert absent not in ptx


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_every_type_and_form_compiles(arch):
    names = "fp32_gelu uint8_by_int8 fp8_row_scales fp8_output many_operators mask swiglu qkv"
    built = library(arch, **{name: CASES[name].module() for name in names.split()})
    loaded = tvm_ffi.load_module(str(built.link_job(shared=True).run()))
    assert all(loaded.implements_function(name) for name in names.split())


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("residual_relu", Kernel("cooperative", 192, 192)),
        ("residual_relu", Kernel("pingpong", 128, 128)),
        ("residual_relu", Kernel("swapped", 16, 64)),
        ("fp32_deep", Kernel("cooperative", 128, 96)),
    ],
    ids=str,
)
def test_wgmma_is_pipelined_and_nothing_spills(name, kernel, tmp_path):
    spec = only_spec(CASES[name].module())
    (tmp_path / "k.ptx").write_text(compilers.ptx(kernel_code(spec, kernel, HOPPER).source, HOPPER))
    command = [compilers.find_nvcc().path, "-cubin", f"-arch={HOPPER}", "-Xptxas=-v", "k.ptx"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert " 0 bytes spill stores" in said
    assert "serialized" not in said


def test_regions_of_different_sizes_share_a_kernel():
    shapes = {"f": ((4096, 4096), (4096, 4096)), "g": ((4096, 8192), (4096, 8192))}
    built = library("sm_90a", **{name: module(linear, *pair) for name, pair in shapes.items()})
    (kernel,) = built.kernels.values()
    assert len(built.entries) == 2
    assert len(kernel.source.splitlines()) < 40


def test_a_symbolic_size_picks_among_kernels():
    chosen = plan(only_spec(module(linear, ("n", 4096), (4096, 4096))), "sm_90a", plain=True)
    (_, smallest), *_, (limit, largest) = chosen.choices
    assert (smallest.kernel.schedule, limit, chosen.unaligned) == ("thin", None, None)
    assert largest.kernel.tile_m >= 128


def test_a_symbolic_stride_keeps_a_kernel_that_needs_no_alignment():
    chosen = plan(only_spec(CASES["symbolic_depth"].module()), "sm_90a")
    assert chosen.unaligned.kernel.schedule == "multistage"


@pytest.mark.parametrize("body", [linear, product])
def test_exact_fp32_takes_wgmma_in_either_layout(body):
    spec = only_spec(module(body, (1024, 768), (768, 768), dtype="float32"))
    ((_, choice),) = plan(spec, HOPPER).choices
    assert "TF32TF32_RS" in kernel_code(spec, choice.kernel, HOPPER).source


def test_an_unaligned_output_still_loads_by_tma():
    ((_, choice),) = plan(only_spec(CASES["vocabulary"].module()), "sm_90a").choices
    assert choice.kernel.uses_tma


@pytest.mark.parametrize("name", ["qkv", "symbolic_scores", "many_operators", "mask"])
def test_a_spec_is_hashable_and_survives_json(name):
    spec = only_spec(CASES[name].module())
    assert {families.spec_from_json(to_json(spec))} == {spec}


class TestArgumentChecks:
    @pytest.fixture(scope="class")
    @classmethod
    def entry(cls):
        built = library("sm_80", f=module(product, ("n", 8), (8, 16)))
        return tvm_ffi.load_module(str(built.link_job(shared=True).run()))["f"]

    @pytest.mark.parametrize(
        ("first", "message"),
        [
            (tvm.runtime.empty((4, 8), "float32"), "must have dtype float16, not float32"),
            (tvm.runtime.empty((4, 9), "float16"), r"must have shape \(4, 8\), not \(4, 9\)"),
            (tvm.runtime.empty((), "float16"), "has too few dimensions"),
            (np.zeros((8, 4), "float16").T, "must be contiguous"),
            (np.zeros(33, "float16")[1:].reshape(4, 8), "must start at an address aligned"),
            (tvm.runtime.empty((4, 8), "float16"), "must be on a CUDA device"),
            (3, "must be a tensor"),
        ],
    )
    def test_a_bad_argument_is_named(self, entry, first, message):
        with pytest.raises((ValueError, TypeError), match=f"f: argument 0 {message}"):
            entry(first, None, None)

    def test_count(self, entry):
        with pytest.raises(TypeError, match="expected 3 arguments"):
            entry(None)
