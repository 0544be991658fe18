from unittest import mock

import numpy as np
import pytest
import tvm
import tvm_ffi
from hypothesis import given, settings
from hypothesis import strategies as st
from tvm import relax
from tvm.relax import op
from tvm.relax.op import nn

import byoc
from byoc.codegen.conv import narrow
from byoc.codegen.conv.plan import uses_tma
from byoc.codegen.conv.spec import ConvSpec
from byoc.codegen.families import FAMILIES, Settings
from byoc.codegen.gemm.kernels import HOPPER_SCHEDULES, choices_for, kernels_for
from byoc.codegen.gemm.spec import GemmSpec
from byoc.codegen.gpu import HOPPER
from byoc.codegen.source import Library
from byoc.codegen.toolchain import compilers
from byoc.remainder import pipeline
from byoc.remainder.tvm_kernels import cuda_target
from byoc.rewrites import batch_norm, layout, patches
from byoc.runner import Runner
from tests.support.graphs import (
    beside_regions,
    checked_partition,
    let,
    module,
    only_spec,
    source_of,
)
from tests.support.reference import assert_close, assert_right_values, interpret, random_inputs
from tests.support.rewriting import TARGETS, assert_same_meaning, patterns_of


def nhwc(x, w, **settings):
    return nn.conv2d(x, w, data_layout="NHWC", kernel_layout="OHWI", **settings)


def plain(image, filters, dtype="float16", sizes=({},), conv=nhwc, **settings):
    return module(lambda x, w: conv(x, w, **settings), image, filters, dtype=dtype), sizes


def block(x, w, b):
    return nn.relu(nhwc(x, w, padding=1) + b + x)


N = [{"n": n} for n in (0, 1, 5)]
STEM = {"conv": nn.conv2d, "strides": 2, "padding": 3}
UNEVEN = {"strides": (3, 2), "dilation": (2, 3), "padding": (1, 4, 2, 0)}
CASES = {
    "3x3": plain((2, 14, 13, 64), (72, 3, 3, 64), padding=1),
    "strided": plain((3, 15, 14, 128), (64, 3, 3, 128), "bfloat16", strides=2, padding=1),
    "strided 1x1": plain((2, 14, 14, 64), (128, 1, 1, 64), strides=2),
    "1x1": plain((2, 7, 7, 64), (40, 1, 1, 64)),
    "all different": plain((2, 17, 19, 72), (24, 2, 3, 72), **UNEVEN),
    "deep and small": plain((1, 7, 7, 512), (128, 3, 3, 512), padding=1),
    "joined taps": plain((2, 9, 21, 24), (20, 3, 5, 24), strides=(1, 2), padding=(1, 0)),
    "odd channels": plain((2, 9, 8, 13), (7, 3, 3, 13), padding=1),
    "even channels": plain((2, 9, 8, 10), (12, 3, 3, 10), padding=2),
    "two channels": plain((2, "h", 8, 2), (8, 3, 3, 2), sizes=[{"h": 9}], padding=1),
    "one channel": plain((2, "h", 8, 1), (7, 3, 3, 1), sizes=[{"h": 9}], padding=1),
    "long stride, joined taps": plain((2, 3, 160, 1), (24, 1, 80, 1), strides=(1, 16)),
    "long stride": plain((1, 30, 30, 64), (8, 2, 2, 64), strides=9),
    "fp32": plain((2, 9, 8, 20), (12, 3, 3, 20), "float32", padding=1),
    "fp32 result": plain((1, 6, 6, 64), (16, 3, 3, 64), out_dtype="float32"),
    "stem": plain(("n", 3, 32, 30), (64, 3, 7, 7), sizes=N, **STEM),
    "3x3 stem": plain(("n", 3, 32, 30), (32, 3, 3, 3), sizes=N, **STEM | {"padding": 1}),
    "fp32 stem": plain((1, 3, 20, 20), (16, 3, 7, 7), "float32", **STEM),
    "patches": plain(("n", 3, 32, 48), (24, 3, 16, 16), sizes=N, conv=nn.conv2d, strides=16),
    "large filter": plain((1, 256, 7, 6), (256, 256, 3, 3), conv=nn.conv2d, padding=1),
    "large filter, all different": plain(
        (2, 301, 9, 11), (297, 301, 2, 3), "bfloat16", conv=nn.conv2d, **UNEVEN
    ),
    "large filter, one pixel": plain((1, 64, 7, 7), (96, 64, 7, 7), "float32", conv=nn.conv2d),
    "residual": (module(block, ("n", 6, 5, 64), (64, 3, 3, 64), (64,)), N),
    "any image size": plain(
        ("n", "h", "v", 64),
        (16, 3, 3, 64),
        sizes=[{"n": 2, "h": 5, "v": 12}, {"n": 1, "h": 1, "v": 1}],
        strides=2,
        padding=1,
    ),
}


@pytest.mark.usefixtures("heavy_only")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_values(name, target):
    mod, sizes = CASES[name]
    assert patterns_of(mod) == ["conv2d"]
    checked_partition(mod)
    assert_right_values(mod, target, sizes)


@pytest.mark.gpu
def test_tf32():
    assert_right_values(CASES["fp32"][0], "sm_90a", tolerance=2e-3, allow_tf32=True)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "name", ["stem", "3x3 stem", "all different", "joined taps", "large filter"]
)
def test_a_nan_reaches_only_the_windows_over_it(name, target):
    mod, _ = CASES[name]
    x, w = random_inputs(mod, {"n": 2})
    x[0, 2, 4, 4] = w[1, 0, 0, 0] = np.nan
    (got,), (wanted,) = Runner(byoc.compile(mod, target))(x, w), interpret(mod, [x, w], {"n": 2})
    np.testing.assert_array_equal(np.isnan(got), np.isnan(wanted))


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))


@pytest.mark.usefixtures("heavy_only")
@settings(max_examples=25)
@given(
    taps=pairs,
    strides=pairs,
    dilation=pairs,
    padding=st.tuples(*[st.integers(0, 2)] * 4),
    depth=st.sampled_from([1, 3, 8]),
    data_layout=st.sampled_from(["NCHW", "NHWC", "CHWN"]),
    kernel_layout=st.sampled_from(["OIHW", "HWIO", "OHWI"]),
)
def test_the_layout_pass_keeps_any_convolution(taps, depth, **attrs):
    image = dict(zip("NCHW", (2, depth, 12, 18), strict=True))
    filters = dict(zip("OIHW", (4, depth, *taps), strict=True))
    mod = module(
        lambda x, w: nn.conv2d(x, w, **attrs),
        tuple(image[axis] for axis in attrs["data_layout"]),
        tuple(filters[axis] for axis in attrs["kernel_layout"]),
    )
    moved = layout.rewrite(mod)
    assert_same_meaning(moved, mod)
    assert layout.rewrite(moved).same_as(moved)
    assert patterns_of(mod) == ["conv2d"]


@pytest.mark.usefixtures("heavy_only")
@settings(max_examples=25)
@given(
    taps=st.tuples(st.integers(1, 3), st.integers(2, 3)),
    strides=pairs,
    dilation=pairs,
    padding=st.tuples(*[st.integers(0, 2)] * 4),
    data_layout=st.sampled_from(["NCHW", "NHWC", "CHWN"]),
)
def test_gathered_patches_keep_any_convolution(taps, **attrs):
    image = dict(zip("NCHW", (2, 8, 7, 8), strict=True))
    shapes = tuple(image[axis] for axis in attrs["data_layout"]), (256, 8, *taps)
    mod = module(lambda x, w: nn.conv2d(x, w, **attrs), *shapes)
    with mock.patch.object(patches, "_LEAST_FILTER_BYTES", 0):
        moved = layout.rewrite(mod)
        assert type(only_spec(mod)) is GemmSpec
    assert_same_meaning(moved, mod)
    assert layout.rewrite(moved).same_as(moved)


@pytest.mark.usefixtures("heavy_only")
def test_patches_are_gathered_by_one_kernel():
    def body(x, w):
        return nn.conv2d(x, w, padding=1, data_layout="NHWC", kernel_layout="OIHW")

    parts = beside_regions(module(body, (1, 7, 7, 256), (256, 256, 3, 3)))
    functions = pipeline.to_kernels(parts, cuda_target(HOPPER)).functions.values()
    (kernel,) = (f for f in functions if isinstance(f, tvm.tirx.PrimFunc))
    assert kernel.script().count('thread="blockIdx.x"') == 1


@pytest.mark.usefixtures("heavy_only")
def test_which_kernels_serve():
    assert type(only_spec(CASES["1x1"][0])) is type(only_spec(CASES["patches"][0])) is GemmSpec
    specs = {name: only_spec(mod) for name, (mod, _) in CASES.items()}
    others = {n for n, s in specs.items() if isinstance(s, ConvSpec) and not uses_tma(s, "sm_90a")}
    assert others == {"two channels", "one channel", "long stride", "3x3 stem", "fp32 stem"}
    assert (specs["stem"].window.channels, specs["3x3 stem"].window.channels) == (24, 8)
    assert narrow.gains(specs["3x3 stem"], HOPPER)


@pytest.mark.parametrize(
    ("arch", "instruction"), [("sm_90a", ".im2col."), ("sm_80", "cp.async.ca")]
)
def test_the_kernels_compile(arch, instruction):
    library = source_of(CASES["joined taps"][0], arch)
    assert instruction in compilers.ptx(next(iter(library.kernels.values())).source, arch)
    entries = tvm_ffi.load_module(str(library.link_job(shared=True).run()))
    assert all(map(entries.implements_function, library.entries))


def test_an_image_smaller_than_the_filter_is_refused():
    mod, _ = plain((1, "h", 4, 8), (8, 3, 3, 8), strides=2)
    spec = only_spec(mod)
    with pytest.raises(byoc.ByocError, match="a window of 3 does not give 1 outputs from 2 pixels"):
        spec.window.y.check([2, 1])


def constant(*shape, low=-1.0, dtype="float16"):
    values = np.random.default_rng(sum(shape)).uniform(low, 1, shape)
    return relax.const(values.astype(dtype))


def normalised(x, spelled, **attrs):
    """A batch norm over axis 1 with constant statistics; `spelled` out, for the reference."""
    x = let(x)
    count, dtype = int(x.ty.shape[1]), str(x.ty.dtype)
    vectors = [constant(count, low=low, dtype=dtype) for low in (-2, -1, -0.5, 0.25)]
    if not spelled:
        return nn.batch_norm(x, *vectors, axis=1, training=False, **attrs)[0]
    gamma, beta, mean, variance = (op.reshape(v, [count] + [1] * (x.ty.ndim - 2)) for v in vectors)
    y = (x - mean) / op.sqrt(variance + relax.const(1e-5, dtype))
    y = y * gamma if attrs.get("scale", True) else y
    return y + beta if attrs.get("center", True) else y


@pytest.mark.parametrize("shape", [(2, 5), (2, 5, 3, 4)])
@pytest.mark.parametrize("attrs", [{}, {"scale": False}, {"center": False}])
def test_batch_norm_keeps_its_values_and_its_type(shape, attrs):
    mod = module(lambda x: normalised(x, False, **attrs), shape)
    spelled = module(lambda x: normalised(x, True, **attrs), shape)
    folded = batch_norm.rewrite(mod)
    relax.analysis.well_formed(folded)
    tvm.ir.assert_structural_equal(folded["main"].ty, mod["main"].ty)
    assert_same_meaning(folded, spelled)
    assert batch_norm.rewrite(folded).same_as(folded)


def test_a_training_batch_norm_stays():
    mod = module(lambda x, v: nn.batch_norm(x, v, v, v, v, axis=1, training=True)[0], (4, 3), (3,))
    assert batch_norm.rewrite(mod).same_as(mod)


def test_batch_norm_whose_whole_result_is_returned():
    mod = module(lambda x, v: nn.batch_norm(x, v, v, v, v, axis=1, training=False), (4, 3), (3,))
    x, v = np.ones((4, 3), "float16"), np.array([1, 4, 9], "float16")
    y, mean, variance = Runner(byoc.compile(mod, "cpu"))(x, v)
    assert_close(y, np.broadcast_to([1.0, -2, -15], (4, 3)))
    assert mean.tolist() == variance.tolist() == [1, 4, 9]


def resnet(spelled):
    def body(x, w0, w1, w2, w3, w4):
        def layer(x, w, **settings):
            return normalised(nn.conv2d(x, w * relax.const(0.2, "float16"), **settings), spelled)

        x = nn.relu(layer(x, w0, strides=2, padding=3))
        x = let(nn.max_pool2d(x, (3, 3), (2, 2), (1, 1)))
        y = layer(nn.relu(layer(x, w1)), w2, strides=2, padding=1)
        x = nn.relu(y + layer(x, w3, strides=2))
        return op.matmul(op.mean(x, [-1, -2]), w4)

    filters = [(16, 3, 7, 7), (8, 16, 1, 1), (32, 8, 3, 3), (32, 16, 1, 1), (32, 10)]
    return module(body, ("n", 3, 32, 32), *filters)


@pytest.mark.usefixtures("heavy_only")
def test_a_resnet_changes_layout_only_at_its_input():
    mod = resnet(spelled=False)
    main = checked_partition(mod)["main"]
    tvm.ir.assert_structural_equal(main.ty, mod["main"].ty)
    values = [binding.value for block in main.body.blocks for binding in block.bindings]
    batched = [v for v in values if relax.analysis.tir_vars_in_type(v.ty)]
    called = [v.op for v in batched if isinstance(v, tvm.ir.Call)]
    first = next(i for i, callee in enumerate(called) if isinstance(callee, tvm.ir.GlobalVar))
    left = [callee.name for callee in called[first:] if isinstance(callee, tvm.ir.Op)]
    assert left == ["relax.nn.max_pool2d", "relax.mean"]
    convolutions = [r for r in byoc.explain(mod).regions if r.pattern == "cutlass.conv2d"]
    assert [r.operators.count("astype") for r in convolutions] == [2] * 4
    assert not any("subtract" in r.operators for r in convolutions)


@pytest.mark.parametrize("target", TARGETS)
def test_resnet_values(target):
    runner, spelled = Runner(byoc.compile(resnet(spelled=False), target)), resnet(spelled=True)
    arrays = random_inputs(spelled, {"n": 3})
    assert_close(runner(*arrays)[0], interpret(spelled, arrays, {"n": 3})[0], 4e-3)


@pytest.mark.usefixtures("heavy_only")
@pytest.mark.parametrize("target", TARGETS)
def test_a_grouped_convolution_between_two_others(target):
    def body(x, w, w_grouped):
        return nn.conv2d(nn.relu(nn.conv2d(nn.conv2d(x, w), w_grouped, groups=2)), w)

    mod = module(body, (2, 8, 9, 9), (8, 8, 1, 1), (8, 4, 3, 3), dtype="float32")
    assert patterns_of(mod) == ["conv2d"] * 3
    assert_right_values(mod, target)


@pytest.mark.parametrize(
    ("filters", "dtype", "groups", "reason"),
    [
        (("r*2", 4, 3, 3), "float16", 2, "static number of filters"),
        ((8, 8, 3, 3), "float64", 1, "no kernel convolves float64"),
        ((8, 8, "r", 3), "float32", 1, "static height"),
    ],
)
def test_what_is_left_has_a_reason(filters, dtype, groups, reason):
    mod, _ = plain((1, 8, 6, 6), filters, dtype, conv=nn.conv2d, groups=groups)
    report = byoc.explain(mod)
    assert not report.regions
    assert reason in report.left_behind[0].reason


def test_a_layout_that_splits_an_axis_has_a_reason():
    layouts = {"data_layout": "NCHW4c", "kernel_layout": "OIHW4i4o"}
    mod = module(lambda x, w: nn.conv2d(x, w, **layouts), (1, 1, 6, 6, 4), (1, 1, 3, 3, 4, 4))
    assert "splits an axis" in byoc.explain(mod).left_behind[0].reason


def every_launch(spec, schedule):
    """A library with an entry point for each way to launch a small and a large tile."""
    problem, library = spec.concrete(), Library(HOPPER)
    kernels = [k for k in kernels_for(problem, schedule != "multistage") if k.schedule == schedule]
    choices = [c for kernel in (kernels[0], kernels[-1]) for c in choices_for(problem, kernel)]
    for number, choice in enumerate(choices):
        options = Settings(
            "sm_80" if schedule == "multistage" else HOPPER, tuned=lambda _, c=choice: c
        )
        library.add(f"launch_{number}", spec, FAMILIES[ConvSpec].emit(spec, options))
    return library, choices


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", [*HOPPER_SCHEDULES, "multistage"])
def test_every_launch(schedule):
    mod, _ = plain((5, 29, 23, 136), (264, 3, 3, 136), strides=(1, 2), padding=1)
    library, choices = every_launch(only_spec(mod), schedule)
    entries = tvm_ffi.load_module(str(library.link_job(shared=True).run()))
    arrays = random_inputs(mod, {})
    (wanted,) = interpret(mod, arrays, {})
    wrong = []
    for number, choice in enumerate(choices):
        blank = np.full(wanted.shape, np.nan, "float16")
        tensors = [tvm.runtime.tensor(array, tvm.cuda()) for array in (*arrays, blank)]
        entries[f"launch_{number}"](*tensors)
        if not np.allclose(tensors[-1].numpy(), wanted, rtol=2e-3, atol=2e-3):
            wrong.append(str(choice))
    assert not wrong, f"{len(wrong)} of {len(choices)}: {wrong}"
