import re

import numpy as np
import pytest
import tvm_ffi
from tvm import relax
from tvm.relax import op
from tvm.relax.op import nn

import byoc
from byoc.codegen.toolchain import compilers
from byoc.rewrites import norms
from byoc.runner import Runner
from tests.support.graphs import checked_partition, let, module, only_spec, operators, source_of
from tests.support.reference import assert_close, assert_right_values, interpret, random_inputs
from tests.support.rewriting import TARGETS, assert_same_meaning, patterns_of


def number(value, dtype="float32"):
    return relax.const(value, dtype)


def mean(x, axes=(-1,)):
    return op.mean(x, list(axes), keepdims=True)


def onnx_norm(x, axes=(-1,)):
    centred = let(x - mean(x, axes))
    return centred / op.sqrt(mean(op.power(centred, number(2)), axes) + number(1e-5))


def llama_norm(x, g):
    wide = let(op.astype(x, "float32"))
    normalised = wide * op.rsqrt(mean(op.power(wide, number(2))) + number(1e-6))
    return g * op.astype(normalised, str(x.ty.dtype))


def rms(x):
    return x * op.rsqrt(mean(op.square(x)) + number(1e-5))


def layer_norm(x, g, b):
    return nn.layer_norm(x, g, b, axes=[-1])


X, G = (2, 3, 24), (24,)
# The body, its parameters' shapes, their dtype, and the operators after the rewrite.
SPELLINGS = {
    "onnx": (lambda x, g, b: onnx_norm(x) * g + b, [X, G, G], "float32", ["nn.layer_norm"]),
    "no affine": (lambda x: onnx_norm(x), [X], "float32", ["nn.layer_norm"]),
    "two axes": (
        lambda x, g: g * onnx_norm(x, (2, 1)), [X, X[1:]], "float32", ["nn.layer_norm"],
    ),
    "mean taken twice": (
        lambda x: (x - (m := let(mean(x)))) * op.rsqrt(number(1e-5) + mean((x - m) * (x - m))),
        [X], "float32", ["nn.layer_norm"],
    ),
    "variance operator": (
        lambda x: (x - mean(x)) / op.sqrt(op.variance(x, [-1], keepdims=True) + number(1e-3)),
        [X], "float32", ["nn.layer_norm"],
    ),
    "llama": (llama_norm, [X, G], "bfloat16", ["nn.rms_norm"]),
    "sum over count": (
        lambda x: x * op.power(op.sum(x * x, [2], True) / number(24) + number(1), number(-0.5)),
        [X], "float32", ["nn.rms_norm"],
    ),
    "reciprocal": (
        lambda x: x * (number(1) / op.sqrt(op.sum(x * x, [2], True) * number(1 / 24) + number(1))),
        [X], "float32", ["nn.rms_norm"],
    ),
    "scale in fp32": (
        lambda x, g: op.astype(rms(let(op.astype(x, "float32"))) * g, "float16"),
        [X, (24, "float32")], "float16", ["astype", "nn.rms_norm", "astype"],
    ),
    "scale by row": (
        lambda x, g: rms(x) * g, [X, (3, 1)], "float32", ["nn.rms_norm", "multiply"],
    ),
    "statistic returned": (
        lambda x: (m := let(mean(x * x)), x / op.sqrt(m + number(1e-5))),
        [X], "float32", ["multiply", "mean", "nn.rms_norm"],
    ),
    "mean of another tensor": (
        lambda x, y: rms(let(x - mean(y))), [X, X], "float32", ["mean", "subtract", "nn.rms_norm"],
    ),
    "mean of other axes": (
        lambda x: rms(let(x - mean(x, (1, 2)))),
        [X], "float32", ["mean", "subtract", "nn.rms_norm"],
    ),
}  # fmt: skip
SQUARE = (6, 6)
NO_NORMS = {
    "first axis": lambda x, y: onnx_norm(x, (0,)),
    "another numerator": lambda x, y: y * op.rsqrt(mean(x * x) + number(1e-5)),
    "a product": lambda x, y: x * op.rsqrt(mean(x * y) + number(9)),
    "fourth power": lambda x, y: x * op.rsqrt(mean(op.power(x, number(4))) + number(1e-5)),
    "wrong count": lambda x, y: x * op.rsqrt(op.sum(x * x, [1], True) / number(5) + number(1)),
    "axis dropped": lambda x, y: x * op.rsqrt(op.mean(x * x, [1]) + number(1e-5)),
    "times the root": lambda x, y: x * op.sqrt(mean(x * x) + number(1e-5)),
    "root over x": lambda x, y: op.sqrt(mean(x * x) + number(1e-5)) / x,
    "epsilon outside": lambda x, y: x / (op.sqrt(mean(x * x)) + number(0.1)),
    "variance only centred": lambda x, y: x / op.sqrt(mean(op.square(x - mean(x))) + number(1)),
}


@pytest.mark.usefixtures("heavy_only")
@pytest.mark.parametrize("name", SPELLINGS)
def test_spelled_out_norms_become_one_operator(name):
    body, shapes, dtype, left = SPELLINGS[name]
    mod = module(body, *shapes, dtype=dtype)
    rewritten = norms.rewrite(mod)
    relax.analysis.well_formed(rewritten)
    assert operators(rewritten["main"]) == left
    assert_same_meaning(rewritten, mod)
    assert norms.rewrite(rewritten).same_as(rewritten)
    assert len(patterns_of(mod)) == 1


@pytest.mark.parametrize("name", NO_NORMS)
def test_look_alikes_stay(name):
    mod = module(NO_NORMS[name], SQUARE, SQUARE, dtype="float32")
    assert norms.rewrite(mod).same_as(mod)


def residual(x, r, g, b):
    total = let(x + r)
    return total, layer_norm(total, g, b)


def pre_norm_block(x, r, g, w):
    total = let(x + r)
    return op.matmul(llama_norm(total, g), w) + total


def rows(width, dtype="float16", count=5):
    return module(layer_norm, (count, width), (width,), (width,), dtype=dtype), [{}]


N = [{"n": n} for n in (0, 1, 131)]
# Each is one region, and leaves nothing to TVM.
REGIONS = {
    **{f"width {width}": rows(width) for width in (1, 7, 24, 100, 768, 1288, 5003, 20000)},
    "fp32": rows(384, "float32"),
    "bf16": rows(576, "bfloat16"),
    "sum returned": (module(residual, ("n", 136), ("n", 136), (136,), (136,)), N),
    "broadcast residual": (
        module(lambda x, r, g, b: layer_norm(x + r, g, b), ("n", 3, 40), (1, 3, 40), (40,), (40,)),
        N,
    ),
    "symbolic width": (
        module(lambda x, g: nn.rms_norm(x, g), ("n", "k"), ("k",)),
        [{"n": 3, "k": k} for k in (0, 1, 64, 333, 4104, 4999, 40000)],
    ),
    "llama": (module(llama_norm, (2, "n", 64), (64,), dtype="bfloat16"), N),
    "two axes": (module(lambda x, g: nn.rms_norm(x, g, axes=[1, 2]), X, X[1:]), [{}]),
    "modulated": (
        module(
            lambda x, g, b, s: op.astype(nn.gelu(layer_norm(x, g, b) * s), "bfloat16"),
            X, G, G, (2, 1, 24),
        ),
        [{}],
    ),
    "permuted rows": (
        module(lambda x, g: nn.rms_norm(op.permute_dims(x, [1, 0, 2]), g), X, G), [{}],
    ),
}  # fmt: skip


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", REGIONS)
def test_values(name, target):
    mod, sizes = REGIONS[name]
    assert len(patterns_of(mod)) == 1
    assert operators(checked_partition(mod)["main"]) == []
    assert_right_values(mod, target, sizes)


@pytest.mark.parametrize("target", TARGETS)
def test_rows_far_from_zero_and_rows_that_are_not_finite(target):
    mod, _ = rows(384, "float32")
    x, g, b = random_inputs(mod, {})
    x[0] += 3000
    x[1] = 1234.567
    x[2, 5], x[3, 383] = np.nan, np.inf
    (got,), (wanted,) = Runner(byoc.compile(mod, target))(x, g, b), interpret(mod, [x, g, b], {})
    assert np.isnan(got[2:4]).all()
    assert_close(got[[0, 1, 4]], wanted[[0, 1, 4]])


def test_the_kernel_compiles_to_whole_vectors():
    library = source_of(REGIONS["sum returned"][0], "sm_90a")
    entries = tvm_ffi.load_module(str(library.link_job(shared=True).run()))
    assert all(map(entries.implements_function, library.entries))
    (kernel,) = library.kernels.values()
    ptx = compilers.ptx(kernel.source, "sm_90a")
    assert set(re.findall(r"(?:ld|st)\.global\.(\w+)", ptx)) == {"v4"}
    assert "griddepcontrol.wait" in ptx


def test_the_sum_is_an_output_only_where_others_read_it():
    shapes = X, X, G, G
    assert only_spec(module(residual, *shapes)).prologue.result is not None
    alone = only_spec(module(lambda *args: residual(*args)[1], *shapes))
    assert alone.prologue.result is None
    assert "add" in [step.op for step in alone.prologue.steps]


def test_a_matmul_takes_the_add_first():
    mod = module(lambda x, w, g, b: layer_norm(op.matmul(x, w) + x, g, b), X, (24, 24), G, G)
    matmul, norm = byoc.explain(mod).regions
    assert "add" in matmul.operators
    assert norm.operators == ["nn.layer_norm"]


def test_a_sum_that_a_later_matmul_reads():
    mod = module(pre_norm_block, (40, 24), (40, 24), G, (24, 24))
    assert patterns_of(mod) == ["rms_norm", "matmul"]
    assert operators(checked_partition(mod)["main"]) == []
    assert_right_values(mod, "cpu")


@pytest.mark.usefixtures("heavy_only")
def test_a_sum_that_the_scale_needs_stays_outside():
    def body(x, r):
        total = let(x + r)
        return nn.rms_norm(total, op.sum(total, [0, 1]))

    mod = module(body, X, X, dtype="float32")
    assert operators(checked_partition(mod)["main"]) == ["add", "sum"]
    assert_right_values(mod, "cpu")


@pytest.mark.usefixtures("heavy_only")
@pytest.mark.parametrize(
    ("body", "dtype", "reason"),
    [
        (lambda x, g: nn.rms_norm(x, g, axes=[0]), "float32", "must be the last"),
        (lambda x, g: nn.rms_norm(x, g), "float64", "float64"),
    ],
)
def test_what_is_left_has_a_reason(body, dtype, reason):
    report = byoc.explain(module(body, SQUARE, (6,), dtype=dtype))
    assert not report.regions
    assert reason in report.left_behind[0].reason
