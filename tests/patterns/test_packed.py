"""Matmuls of packed weights: each format, the forms of regions, and what stays apart."""

import contextlib
import re

import numpy as np
import pytest
from tvm import relax
from tvm.relax import op

import byoc
from byoc.codegen.families import spec_from_json
from byoc.codegen.gemm.packed import few_rows
from byoc.codegen.gemm.packed.spec import PackedSpec
from byoc.codegen.spec import to_json
from byoc.codegen.toolchain import compilers
from byoc.compiler import pipeline
from byoc.compiler.options import Options
from byoc.runner import Runner
from tests.support.cases import linear, nn
from tests.support.graphs import checked_partition, let, module, source_of
from tests.support.packed import FORMATS, c, gptq, int8, two_a_byte
from tests.support.reference import assert_close, interpret, random_inputs
from tests.support.simulator import simulating

GPU = pytest.param(None, marks=pytest.mark.gpu)
RNG = np.random.default_rng


def specs_of(mod):
    return list(pipeline.partitioned(mod, Options()).specs().values())


def of_constants(weight):
    return let(weight.build(*map(relax.const, weight.arrays)))


@contextlib.contextmanager
def runner_of(mod, target):
    with simulating(PackedSpec) if target == "simulated" else contextlib.nullcontext():
        yield Runner(byoc.compile(mod, target and "cpu"))


def check(body, weights, shapes, dtype, target, sizes=({},)):
    """`body` takes its inputs and then the dense weights, as one region. Gives that one's spec."""
    mod = module(lambda *xs: body(*xs, *map(of_constants, weights)), *shapes, dtype=dtype)
    dense = module(body, *shapes, *(weight.dense.shape for weight in weights), dtype=dtype)
    (spec,) = specs_of(mod)
    assert isinstance(spec, PackedSpec) and not byoc.explain(mod).left_behind
    with runner_of(mod, target) as runner:
        for bound in sizes:
            inputs = random_inputs(mod, bound)
            wanted = interpret(dense, [*inputs, *(weight.dense for weight in weights)], bound)
            for pair in zip(runner(*inputs), wanted, strict=True):
                assert_close(*pair)
    assert spec_from_json(to_json(spec)) == spec
    checked_partition(mod)
    return spec


DTYPES = {name: ("float16", "bfloat16")[at % 2] for at, name in enumerate(FORMATS)}
CASES = [*DTYPES.items(), ("two_a_byte", "bfloat16"), ("int8", "float16"), ("gptq", "float32")]


@pytest.mark.parametrize("target", ["cpu", "simulated", GPU])
@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_each_weight_is_decoded_exactly(name, dtype, target):
    """Each row picks one column of the weights. A second input has many rows."""
    n, k, m = 37, 160 if target else 672, 4 if dtype == "float32" else 16
    weight, eye = FORMATS[name](RNG(0), n, k, dtype), np.eye(k, dtype=dtype)
    many = [] if target == "simulated" else [eye]
    shapes = [(m, k), *(rows.shape for rows in many)]
    mod = module(
        lambda *xs: tuple(linear(x, of_constants(weight)) for x in xs), *shapes, dtype=dtype
    )
    assert [spec.takes_many_rows for spec in specs_of(mod)] == [False, True][: len(shapes)]
    # The dense kernel takes fp32 apart, and drops the product of the low parts.
    tolerance = 1e-6 * (dtype == "float32")
    with runner_of(mod, target) as runner:
        for few in np.split(eye, k // m)[:: 1 if many else 3]:
            for got, rows in zip(runner(few, *many), (few, *many), strict=True):
                wanted = weight.dense[:, rows.argmax(1)].T.astype("float32")
                np.testing.assert_allclose(got.astype("float32"), wanted, tolerance)


def gated(x, gate, up):
    return nn.silu(linear(x, gate)) * linear(x, up)


def halves(x, both):
    parts = let(op.split(linear(x, both), 2, -1))
    return nn.silu(parts[0]) * parts[1]


# A body, its inputs beside the rows, and its weights' formats and lines.
FORMS = {
    "residual": (lambda x, b, r, w: nn.gelu(linear(x, w) + b) + r, ["n", "mn"], [(two_a_byte, 45)]),
    "gated": (gated, [], [(two_a_byte, 45), (int8, 45)]),
    "halves": (halves, [], [(two_a_byte, 48)]),
    "shared": (
        lambda x, *ws: tuple(linear(x, w) for w in ws), [], [(gptq, 70), (gptq, 9), (gptq, 33)]
    ),
}  # fmt: skip


def check_form(name, m, k, dtype, target, sizes=({},)):
    body, others, made = FORMS[name]
    weights = [make(RNG(at), n, k, dtype) for at, (make, n) in enumerate(made)]
    shapes = [(m, k), *(tuple(map({"m": m, "n": 45}.get, letters)) for letters in others)]
    return check(body, weights, shapes, dtype, target, sizes)


@pytest.mark.parametrize("target", ["cpu", "simulated", GPU])
@pytest.mark.parametrize(
    ("name", "m", "k", "dtype"),
    [
        ("residual", 13, 1184, "float16"),
        ("gated", 1, 1024, "bfloat16"),
        ("halves", 1, 96, "float32"),
        ("shared", 7, 96, "float16"),
    ],
)
def test_regions_have_the_forms_of_dense_ones(name, m, k, dtype, target):
    assert not check_form(name, m, k, dtype, target).takes_many_rows


@pytest.mark.parametrize(
    ("name", "m", "strips", "dtype"),
    [("shared", 11, 3, "float16"), ("gated", 3, 4, "bfloat16"), ("residual", 5, 4, "float32")],
)
def test_the_blocks_of_large_weights(monkeypatch, name, m, strips, dtype):
    monkeypatch.setattr(few_rows, "blocking", lambda _, rows, __: few_rows.Blocking(rows, strips))
    check_form(name, m, 672, dtype, "simulated")


@pytest.mark.parametrize("target", ["cpu", GPU])
@pytest.mark.parametrize(
    ("name", "dtype"), [("gated", "bfloat16"), ("halves", "float32"), ("shared", "float16")]
)
def test_many_rows_have_those_forms_too(name, dtype, target):
    assert check_form(name, 70, 608, dtype, target).takes_many_rows


@pytest.mark.parametrize("target", ["cpu", GPU])
def test_open_rows_take_both_ways(target):
    sizes = [{"m": m} for m in (1, 3, 9, 16, 17, 33, 130, 1100)]
    spec = check_form("residual", "m", 4256, "float16", target, sizes)
    assert spec.few_rows == 16 and spec.takes_many_rows


@pytest.mark.parametrize("target", ["cpu", GPU])
def test_an_odd_depth_takes_the_way_of_many_rows(target):
    spec = check(linear, [int8(RNG(0), 21, 77, "float16")], [(2, 77)], "float16", target)
    assert not spec.few_rows


def test_constants_and_parameters_stay_packed():
    weight = two_a_byte(RNG(0), 64, 256, "float16")
    given = [(*array.shape, str(array.dtype)) for array in weight.arrays]
    of_parameters = module(lambda x, q, s: linear(x, let(weight.build(q, s))), (4, 256), *given)
    of_parameters["main"] = of_parameters["main"].with_attr("num_input", 1)
    for mod in (of_parameters, module(lambda x: linear(x, of_constants(weight)), ("m", 256))):
        prepared = pipeline.prepared(pipeline.partitioned(mod, Options()))
        own = (f for f in prepared.functions.values() if "Codegen" not in f.attrs)
        assert not any("(64, 256)" in function.script() for function in own)


def test_layers_that_differ_in_a_short_list_keep_their_own():
    codes = RNG(0).integers(0, 256, (8, 16, 1), "uint8")

    def layer(x, shifts):
        steps = op.bitwise_and(op.right_shift(relax.const(codes), shifts), c(15, "uint8"))
        return linear(x, let(op.astype(op.reshape(steps, (8, 32)), "float16")))

    lists = [[0, 4], [4, 0]]
    mod = module(
        lambda x, y: (layer(x, c(lists[0], "uint8")), layer(y, c(lists[1], "uint8"))),
        *[(2, 32)] * 2,
    )
    assert [len(spec.packed) for spec in specs_of(mod)] == [1, 1]
    checked_partition(mod)
    x = RNG(1).integers(-2, 3, (2, 32)).astype("float16")
    for got, shifts in zip(Runner(byoc.compile(mod, "cpu"))(x, x), lists, strict=True):
        np.testing.assert_array_equal(got, x @ (codes >> shifts & 15).reshape(8, 32).T)


def test_four_bits_are_decoded_in_pairs_from_wide_loads():
    weight = two_a_byte(RNG(0), 64, 256, "bfloat16", group=128)
    mod = module(lambda x: linear(x, of_constants(weight)), (1, 256), dtype="bfloat16")
    (kernel,) = source_of(mod, "sm_90a").kernels.values()
    counts = [kernel.source.count(word) for word in ("load_words<16,", "fields<", "multiply_pairs")]
    assert counts == [1, 16, 16]
    loads = set(re.findall(r"ld\.global\S*", compilers.ptx(kernel.source, "sm_90a")))
    assert {re.sub(r"\.[ub](\d)", r".\1", load) for load in loads} == {
        "ld.global.v4.32",
        "ld.global.16",
    }


@pytest.mark.parametrize("target", ["cpu", "simulated"])
@pytest.mark.parametrize("k", [8, 64])
def test_an_index_out_of_range_is_an_error(k, target):
    """Eight indices are compiled in."""
    codes, places = c(np.ones((24, k)), "int8"), c(np.arange(k) + 1, "int32")
    mod = module(lambda x: linear(x, let(op.astype(op.take(codes, places, 1), "float16"))), (1, k))
    assert isinstance(*specs_of(mod), PackedSpec)
    with runner_of(mod, target) as runner, pytest.raises(IndexError, match="out of range"):
        runner(np.ones((1, k), "float16"))


def widened(x, q):
    return op.matmul(op.astype(x, "float16"), op.astype(q, "float16"))


@pytest.mark.parametrize(
    "inputs",
    [
        [(4, 64, "float8_e4m3fn"), (64, 32, "float8_e4m3fn")],
        [(4, 64), (64, 32, "int32")],
        [(4, 64), (64, 32, "bool")],
        [(2, 4, 64), (2, 64, 32, "int8")],
        [(4, 64), (64, "n", "int8")],
    ],
)
def test_what_is_no_packed_matrix_is_a_dense_region(inputs):
    assert not any(isinstance(spec, PackedSpec) for spec in specs_of(module(widened, *inputs)))


def test_the_report_says_why_a_weight_is_expanded():
    (region,) = byoc.explain(module(widened, (4, 64), (64, "n", "int8"))).regions[-1:]
    assert "no cutlass.matmul_packed: a packed weight needs static sizes" in region.notes


def test_without_the_entry_constants_are_expanded_once():
    mod = module(lambda x: linear(x, of_constants(int8(RNG(0), 8, 64, "float16"))), (4, 64))
    with byoc.patterns.scope():
        byoc.patterns.remove_patterns(["cutlass.matmul_packed"])
        assert [region.pattern for region in byoc.explain(mod).regions] == ["cutlass.matmul"]


def test_a_weight_that_is_also_returned_is_decoded_twice():
    def body(x, q):
        weight = let(op.astype(q, "float16") * c(0.01, "float16"))
        return linear(x, weight), weight

    mod = module(body, (4, 64), (32, 64, "int8"))
    assert any(isinstance(spec, PackedSpec) for spec in specs_of(mod))
    inputs = random_inputs(mod, {})
    for pair in zip(
        Runner(byoc.compile(mod, "cpu"))(*inputs), interpret(mod, inputs, {}), strict=True
    ):
        assert_close(*pair)
