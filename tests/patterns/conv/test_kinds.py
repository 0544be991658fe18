"""Convolutions in groups, transposed, and over one or three axes."""

import numpy as np
import pytest
import tvm
import tvm_ffi
from tvm.relax import op

import byoc
from byoc.codegen.conv.general import halo, phased
from byoc.codegen.conv.spec import ConvSpec
from byoc.codegen.families import Settings, family_of, generate, spec_from_json
from byoc.codegen.family import choice_to_json
from byoc.codegen.gemm.kernels import HOPPER_SCHEDULES, REFERENCE, Choice, choices_for, kernels_for
from byoc.codegen.gpu import HOPPER
from byoc.codegen.source import Library
from byoc.codegen.spec import to_json
from byoc.codegen.toolchain import compilers
from tests.support.convolutions import (
    AS_2D,
    DIRECT,
    HALO,
    PHASED,
    SAME,
    Conv,
    by_numpy,
    simulated,
    tensors_for,
)
from tests.support.graphs import check_specs, checked_partition, module, only_spec
from tests.support.reference import assert_close, assert_right_values, interpret
from tests.support.rewriting import TARGETS

CASES = DIRECT | HALO | PHASED | AS_2D


def on_the_gpu(code_of):
    """As `by_numpy`, with the code that this gives for a spec."""

    def run(spec, arrays, _symbols):
        library = Library(HOPPER)
        library.add("region", spec, code_of(spec))
        entries = tvm_ffi.load_module(str(library.link_job(shared=True).run()))
        tensors = [tvm.runtime.tensor(array, tvm.cuda()) for array in arrays]
        entries["region"](*tensors)
        arrays[-1][...] = tensors[-1].numpy()

    return run


def built_for(arch):
    run = on_the_gpu(lambda spec: family_of(spec).emit(spec, Settings(arch)))
    return pytest.param(run, marks=pytest.mark.gpu, id=arch)


def assert_computes(run, case, **more):
    mod, spec = case.as_the_kernel_has_it(**more)
    for sizes in case.sizes:
        arrays, symbols, wanted = tensors_for(mod, spec, sizes)
        run(spec, arrays, symbols)
        assert_close(arrays[-1], wanted)


@pytest.mark.parametrize("run", [by_numpy, built_for(HOPPER), built_for("sm_80")])
@pytest.mark.parametrize("name", CASES)
def test_values(name, run):
    assert_computes(run, CASES[name])


@pytest.mark.parametrize("name", DIRECT | HALO)
def test_values_of_the_simulated_kernels(name):
    assert_computes(simulated, CASES[name])


@pytest.mark.parametrize("name", CASES)
def test_which_kernel_serves(name):
    mod = CASES[name].as_pytorch_has_it()
    checked_partition(mod)
    check_specs(mod)
    spec = only_spec(mod)
    assert spec_from_json(to_json(spec)) == spec
    kinds = {kernel.split("_")[1] for kernel in generate({"f": spec}, Settings(HOPPER)).kernels}
    tables = {"direct": DIRECT, "halo": HALO, "phased": PHASED}
    wanted = {kind for kind, table in tables.items() if name in table}
    assert kinds == wanted or (not wanted and isinstance(spec, ConvSpec))


@pytest.mark.parametrize("name", ["narrow", "narrow, any size", "narrow 3-D"])
def test_the_tuner_measures_the_halo_kernel_and_the_gemm(name):
    _, spec = CASES[name].as_the_kernel_has_it()
    family, kinds = family_of(spec), set()
    problem = family.tuning.problems(spec)[-1]
    for choice in family.tuning.candidates(problem, HOPPER):
        assert family.tuning.stored(problem, HOPPER, choice_to_json(choice)) == choice
        for kernel in family.emit(spec, Settings(HOPPER, tuned=lambda _, c=choice: c)).kernels:
            assert ("halo" in kernel.name) != isinstance(choice, Choice)
        kinds.add(type(choice))
    assert len(kinds) == 2


def untuned(case):
    _, spec = case.as_the_kernel_has_it()
    return family_of(spec).emit(spec, Settings(HOPPER))


@pytest.mark.parametrize(
    ("depth", "filters", "is_halo"),
    [(32, 32, True), (48, 64, True), (64, 16, True), (64, 64, False), (32, 256, False)],
)
def test_the_halo_kernel_takes_few_products_for_a_tap(depth, filters, is_halo):
    (kernel,) = untuned(Conv((32, 56, 56), (3, 3), 1, depth, filters, SAME)).kernels
    assert ("halo" in kernel.name) == is_halo


@pytest.mark.parametrize("run", [simulated, built_for(HOPPER), built_for("sm_80")])
def test_many_filters_get_a_larger_halo_tile(run, monkeypatch):
    monkeypatch.setattr(halo, "SM_COUNT", 1)  # as if the image filled the card
    case = Conv((1, 8, 41), (3, 3), 1, 32, 128, SAME)
    assert "halo_8x14" in untuned(case).kernels[0].name
    assert_computes(run, case)


def test_the_dilations_of_a_line_share_a_kernel():
    cases = [Conv((1, 99), (7,), 1, 32, 32, {"padding": 3 * n, "dilation": n}) for n in (1, 5, 10)]
    (name,) = {kernel.name for case in cases for kernel in untuned(case).kernels}
    assert "halo" in name
    for case in cases:
        assert_computes(simulated, case)


@pytest.mark.parametrize(("taps", "run"), [(4, 2), (3, 132)])
def test_only_phases_of_one_depth_run_side_by_side(taps, run):
    case = Conv((4, 4096), (taps,), 1, 64, 32, {"output_padding": 0, "strides": 2})
    assert f"}}, {run}}}" in untuned(case).body[-1]


def test_which_need_the_multistage_kernel():
    specs = {name: case.as_the_kernel_has_it()[1] for name, case in PHASED.items()}
    others = {name for name, spec in specs.items() if phased.kernels_arch(spec, HOPPER) != HOPPER}
    assert others == {"fp32 groups", "3-D groups"}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", ["causal", "transposed, any size"])
def test_values_in_pytorchs_layouts(name, target):
    assert_right_values(CASES[name].as_pytorch_has_it(), target, CASES[name].sizes)


def with_every_operand(case):
    """One for each element, pixel and image, and a scalar. The result has another type."""
    plain, _ = case.as_the_kernel_has_it()
    shape = [int(size) for size in plain["main"].ret_ty.shape.values]
    (conv,) = [b.value for b in plain["main"].body.blocks[0].bindings][:1]

    def body(x, w, whole, by_pixel, single, by_image):
        y = op.astype(tvm.ir.Call(conv.op, [x, w], conv.attrs) + whole, "float32")
        return y * op.astype(by_pixel * single, "float32") + by_image

    shapes = [[int(size) for size in param.ty.shape.values] for param in plain["main"].params[:2]]
    by_image = [shape[0], *[1] * len(case.taps), shape[-1], "float32"]
    return module(body, *shapes, shape, [*shape[:-1], 1], [1], by_image, dtype=case.dtype)


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("causal", simulated),
        ("groups of 4", simulated),
        ("vocoder", simulated),
        ("transposed, all different", by_numpy),
        *(
            pytest.param(name, *built_for(HOPPER).values, marks=pytest.mark.gpu)
            for name in ("causal", "groups of 4", "transposed, all different", "3-D groups")
        ),
    ],
)
def test_an_epilogue_reads_any_operand(name, run):
    mod = with_every_operand(CASES[name])
    spec = only_spec(mod)
    assert len((spec.outputs[0] if isinstance(spec, ConvSpec) else spec).operands) == 4
    arrays, symbols, wanted = tensors_for(mod, spec, {})
    run(spec, arrays, symbols)
    assert_close(arrays[-1], wanted, 2e-2 if CASES[name].dtype == "bfloat16" else 2e-3)


@pytest.mark.parametrize(
    ("name", "run"),
    [
        *((name, simulated) for name in ("depthwise transposed", "groups of 4")),
        *(
            pytest.param(name, *built_for(HOPPER).values, marks=pytest.mark.gpu)
            for name in ("groups of 4", "groups of 24, dilated", "wide groups", "transposed 1-D")
        ),
    ],
)
def test_a_nan_reaches_only_the_windows_over_it_in_its_group(name, run):
    mod, spec = CASES[name].as_the_kernel_has_it()
    arrays, symbols, _ = tensors_for(mod, spec, {})
    arrays[0][0, 3, ..., CASES[name].depth % arrays[0].shape[-1]] = np.nan
    run(spec, arrays, symbols)
    (wanted,) = interpret(mod, arrays[:-1], {})
    np.testing.assert_array_equal(np.isnan(arrays[-1]), np.isnan(wanted))


@pytest.mark.parametrize("run", [by_numpy, simulated])
def test_sizes_that_do_not_agree_are_refused(run):
    case = DIRECT["depthwise, any size"]
    mod, spec = case.as_the_kernel_has_it()
    arrays, symbols, _ = tensors_for(mod, spec, case.sizes[0])
    arrays[-1], symbols[-1] = arrays[-1][:, :, :5].copy(), 5
    with pytest.raises((byoc.ByocError, ValueError), match="does not give 5 outputs from 12"):
        run(spec, arrays, symbols)


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (Conv((1, 4), (3,), 1, 16, 16, {"output_padding": 0, "strides": 80}), "may add up to 64"),
        (Conv((1, 4, 4), (3, 3), 4, 1, 1, SAME, "float64"), "no kernel convolves float64"),
    ],
)
def test_what_is_left_has_a_reason(case, reason):
    assert reason in byoc.explain(case.as_pytorch_has_it()).left_behind[0].reason


@pytest.mark.parametrize(
    ("name", "arch", "instruction"),
    [
        ("causal", "sm_80", "fma.rn.f32"),
        ("groups of 4", "sm_80", "mma.sync"),
        ("3-D", HOPPER, ".5d.shared::cluster.global.im2col."),
    ],
)
def test_the_kernels_compile(name, arch, instruction):
    (kernel,) = generate(
        {"f": CASES[name].as_the_kernel_has_it()[1]}, Settings(arch)
    ).kernels.values()
    assert instruction in compilers.ptx(kernel.source, arch)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", [*HOPPER_SCHEDULES, "multistage", "reference"])
def test_every_launch(schedule):
    """Its phases differ in depth, and their last rows lie outside the output."""
    settings = {"output_padding": 0, "strides": 2, "padding": 1}
    mod, spec = Conv((9, 39, 31), (3, 3), 2, 136, 136, settings).as_the_kernel_has_it()
    problem, library = phased.as_gemm(spec, HOPPER).concrete(), Library(HOPPER)
    kernels = [k for k in kernels_for(problem, schedule != "multistage") if k.schedule == schedule]
    choices = list(choices_for(problem, kernels[1])) if kernels else [Choice(REFERENCE, 0)]
    for number, choice in enumerate(choices):
        options = Settings(HOPPER, tuned=lambda _, c=choice: c)
        library.add(f"launch_{number}", spec, family_of(spec).emit(spec, options))
    entries = tvm_ffi.load_module(str(library.link_job(shared=True).run()))
    arrays, _, wanted = tensors_for(mod, spec, {})
    wrong = []
    for number, choice in enumerate(choices):
        tensors = [tvm.runtime.tensor(array, tvm.cuda()) for array in arrays]
        entries[f"launch_{number}"](*tensors)
        if not np.allclose(tensors[-1].numpy(), wanted, rtol=2e-3, atol=2e-3):
            wrong.append(str(choice))
    assert not wrong, f"{len(wrong)} of {len(choices)}: {wrong}"
