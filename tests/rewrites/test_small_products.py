"""A large batch of tiny matmuls is a reducing region."""

import pytest
from tvm.relax import op

import byoc
from tests.support.devices import both_targets
from tests.support.experts import grouped
from tests.support.graphs import module
from tests.support.reference import assert_right_values


def patterns_of(mod):
    report = byoc.explain(mod)
    assert not report.left_behind
    return [region.pattern for region in report.regions]


def widened(a, b):
    return op.nn.relu(op.matmul(a, op.permute_dims(b, [0, 2, 1]), "float32"))


@both_targets
@pytest.mark.parametrize(
    ("body", "shapes", "dtype"),
    [
        (op.matmul, [(1100, 64, 9), (1100, 9, 1)], "float16"),
        (op.matmul, [(4, 4), (33, 32, 4, 3)], "float32"),
        (op.matmul, [("b", 1, 3, 3), ("b", 17, 3, 3)], "float32"),
        (widened, [(1024, 2, 40), (1024, 5, 40)], "bfloat16"),
    ],
)
def test_values(body, shapes, dtype, target):
    mod = module(body, *shapes, dtype=dtype)
    assert patterns_of(mod) == ["cutlass.reduce"]
    assert_right_values(mod, target, [{"b": 0}, {"b": 7}] if "b" in shapes[0] else [{}])


@pytest.mark.parametrize(
    "shapes",
    [
        [(1000, 4, 4), (1000, 4, 4)],
        [(2048, 17, 16), (2048, 16, 16)],
        [(2048, 4, 4), (4, 4)],
        [(2048, "m", 4), (2048, 4, 4)],
        [(2048, 4, 0), (2048, 0, 4)],
    ],
)
def test_the_others_stay_matmuls(shapes):
    assert patterns_of(module(op.matmul, *shapes)) == ["cutlass.matmul"]


def test_short_attention_stays_attention():
    def body(q, k, v):
        return op.matmul(op.nn.softmax(op.matmul(q, op.permute_dims(k, [0, 2, 1]))), v)

    assert patterns_of(module(body, *[(4096, 8, 64)] * 3)) == ["cutlass.attention"]


def test_small_experts_stay_a_grouped_matmul():
    mod = module(grouped, (2048, 16), (4, 8, 16), (4, "int32"))
    assert patterns_of(mod) == ["cutlass.matmul_grouped"]


def test_without_reducing_regions_it_stays_a_matmul(heavy_only):
    assert patterns_of(module(op.matmul, (2048, 4, 4), (2048, 4, 4))) == ["cutlass.matmul"]
