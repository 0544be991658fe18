"""Built-in entries are ordinary ones: they can be asked, replaced, removed and vetoed."""

import dataclasses

import pytest
from tvm.relax import op
from tvm.relax.dpl import is_op, wildcard

import byoc
from byoc.patterns import (
    Region,
    Rejection,
    get_pattern,
    get_patterns_with_prefix,
    register_patterns,
    register_veto,
    remove_patterns,
    scope,
)
from tests.support.cases import linear, mm, nn, t
from tests.support.graphs import checked_partition, let, module, operators
from tests.support.reference import assert_right_values

BUILT_IN = [entry.name for entry in get_patterns_with_prefix("")]


def block(x, wq, wk, gate, up, down, gamma, image, filters):
    y = let(nn.rms_norm(x, gamma, axes=[-1]))
    q, k = let(linear(y, wq)), let(linear(y, wk))
    mixed = let(mm(nn.softmax(mm(q, t(k))), k))
    hidden = nn.silu(linear(mixed, gate)) * linear(mixed, up)
    summed = op.ccl.allreduce(nn.relu(linear(hidden, down)))
    return summed, nn.relu(nn.conv2d(image, filters))


MODEL = module(
    block,
    (1, 24, 16),
    *[(16, 16)] * 2,
    *[(32, 16)] * 2,
    (16, 32),
    (16,),
    (1, 8, 6, 6),
    (8, 8, 3, 3),
)


def regions(mod=MODEL, patterns=None):
    return [(row.pattern, row.operators) for row in byoc.explain(mod, patterns).regions]


def names(mod=MODEL, patterns=None):
    return [name.partition(".")[2] for name, _ in regions(mod, patterns)]


def as_tuple(entry, check):
    return entry.name, entry.pattern, entry.arg_patterns, check


@pytest.mark.usefixtures("heavy_only")
def test_the_model_has_every_family():
    assert names() == [
        "rms_norm", "matmul_shared_input", "attention", "matmul_gated", "matmul_all_reduce",
        "conv2d",
    ]  # fmt: skip


def test_a_built_in_check_gives_the_region_or_the_reason():
    verdicts, entry = [], get_pattern("cutlass.matmul")
    watched = as_tuple(entry, lambda match: verdicts.append(entry.check(match)) or verdicts[-1])
    for dtype in ("float16", "float64"):
        byoc.explain(module(lambda a, b: nn.relu(mm(a, b)), (4, 8), (8, 8), dtype=dtype), [watched])
    taken, refused = verdicts
    assert isinstance(taken, Region) and taken.spec.describe() == "float16, M 4, N 8, K 8; maximum"
    assert not refused and "float64" in refused.reason


@pytest.mark.parametrize("check", [lambda entry: entry.check, lambda _: None], ids=["own", "none"])
def test_removing_any_entry_and_adding_its_four_parts_changes_nothing(check):
    before = regions()
    for entry in map(get_pattern, BUILT_IN):
        with scope():
            remove_patterns([entry.name])
            register_patterns([as_tuple(entry, check(entry))])
            assert [e.name for e in get_patterns_with_prefix("")] == BUILT_IN
            assert entry.name.startswith("nccl") or regions() == before
    register_patterns([as_tuple(e, check(e)) for e in get_patterns_with_prefix("")])
    assert regions() == before


def narrow(width):
    return lambda match: int(match.root.ty.shape[-1]) != width or Rejection(f"{width} columns")


@pytest.mark.usefixtures("heavy_only")
@pytest.mark.parametrize("respell", [as_tuple, lambda e, c: dataclasses.replace(e, check=c)])
def test_a_stricter_matmul_holds_in_every_region_of_matmuls(respell):
    register_patterns([respell(get_pattern("cutlass.matmul"), narrow(32))])
    assert "matmul_gated" not in names() and "matmul_all_reduce" in names()
    assert [row.reason for row in byoc.explain(MODEL).left_behind] == ["32 columns"] * 2
    register_patterns([respell(get_pattern("cutlass.matmul"), narrow(16))])
    assert names() == ["rms_norm", "attention", "matmul_gated", "all_reduce", "conv2d"]


def test_a_narrower_pattern_replaces_and_one_at_another_operator_does_not():
    mod = module(lambda a, b: mm(a, b), (4, 8), (8, 8))
    register_patterns([("cutlass.matmul", is_op("relax.add")(wildcard(), wildcard()))])
    assert names(mod) == ["matmul"]
    wide = is_op("relax.matmul")(wildcard().has_dtype("float32"), wildcard())
    register_patterns([("cutlass.matmul", wide)])
    assert names(mod) == []


def test_collectives_join_only_the_matmuls_of_entries_that_take_part():
    assert names(patterns=get_patterns_with_prefix("nccl.")) == ["all_reduce"]


@pytest.mark.usefixtures("heavy_only")
def test_no_convolution_changes_its_layout_without_an_entry_for_it():
    remove_patterns(["cutlass.conv2d"])
    assert operators(checked_partition(MODEL)["main"]) == ["nn.conv2d", "nn.relu"]
    (row,) = byoc.explain(MODEL).left_behind
    assert (row.operator, row.pattern, row.cause) == ("nn.conv2d", "", "not_tried")


def call(name, *args):
    return is_op(f"relax.{name}")(*(arg or wildcard() for arg in args))


@pytest.mark.parametrize(
    ("pattern", "like"),
    [
        (call("multiply", call("nn.silu", call("matmul", 0, 0)), call("matmul", 0, 0)), "gated"),
        (call("matmul", call("nn.softmax", 0), 0), "attention"),
        (call("nn.conv2d", 0, 0), "conv2d"),
        (call("nn.rms_norm", 0, 0), "rms_norm"),
    ],
)
def test_a_users_entry_grows_as_the_family_that_holds_its_match(pattern, like):
    wanted = [("cutlass.mine" if name.endswith(like) else name, ops) for name, ops in regions()]
    register_patterns([("cutlass.mine", pattern)])
    assert regions() == wanted


def test_a_users_matmul_leaves_attention_its_views():
    def layer(x, w, bias):
        heads = let(op.permute_dims(op.reshape(linear(x, w) + bias, [2, 8, 4, 8]), [0, 2, 1, 3]))
        mixed = op.permute_dims(mm(nn.softmax(mm(heads, t(heads))), heads), [0, 2, 1, 3])
        return nn.relu(linear(op.reshape(mixed, [16, 32]), w) + bias)

    mod = module(layer, (16, 32), (32, 32), (32,))
    wanted = [(name.replace("matmul", "mine"), ops) for name, ops in regions(mod)]
    register_patterns([("cutlass.mine", call("add", call("matmul", 0, 0), 0))])
    assert regions(mod) == wanted and len(wanted) == 3
    assert_right_values(mod, "cpu")


@pytest.mark.usefixtures("heavy_only")
def test_what_a_users_entry_matched_goes_to_no_later_one():
    register_patterns([("cutlass.mine", call("matmul", 0, 0))])
    assert set(names()) == {"rms_norm", "mine", "all_reduce", "conv2d"}


@pytest.mark.usefixtures("heavy_only")
def test_a_veto_gives_the_next_entry_its_turn_and_its_reason_to_the_report():
    register_veto(lambda region: region.operators.count("matmul") > 1)

    @register_veto
    def no_images(region):
        return "nn.conv2d" in region.operators and "too small"

    assert set(names()) == {"rms_norm", "matmul", "matmul_all_reduce"}
    rows = [row for row in byoc.explain(MODEL).left_behind if row.operator == "nn.conv2d"]
    assert [(row.reason, row.cause) for row in rows] == [("vetoed by no_images: too small", "veto")]
    assert_right_values(module(lambda x, w: nn.conv2d(x, w), (1, 8, 6, 6), (8, 8, 3, 3)), "cpu")


def test_a_veto_that_raises_is_named():
    register_veto(lambda region: region.size)
    with pytest.raises(byoc.ByocError, match=r"the veto <lambda> raised at \w+: AttributeError"):
        byoc.explain(MODEL)


def test_a_scope_restores_the_registry_after_an_error_too():
    before = regions()
    with pytest.raises(KeyError), scope():
        remove_patterns(["cutlass.attention"])
        register_veto(lambda region: True)
        raise KeyError
    assert regions() == before


def test_removing_an_unknown_name_warns_with_the_nearest():
    with pytest.warns(UserWarning, match=r"'cutlass\.conv2'.*the nearest is 'cutlass\.conv2d'"):
        remove_patterns(["cutlass.conv2", "cutlass.attention"])
    assert get_pattern("cutlass.attention") is None
