"""What is left to TVM has a reason, and what cannot be built is named in our own words."""

import json

import pytest
import tvm
from tvm import relax, topi
from tvm.relax import op

import byoc
from byoc.compiler import partitioner
from byoc.remainder import bytecode, fusion
from tests.support.graphs import let, module
from tests.support.reference import assert_right_values

nn = op.nn


def gated_by_a_split(x, w):
    parts = let(op.split(op.matmul(x, w), 3, 1))
    return nn.silu(parts[0]) * parts[1] + parts[2]


def norm_as_a_kernel(x, weight):
    return relax.BlockBuilder.current().emit_te(topi.nn.rms_norm, x, weight, [1])


LEFT = {
    "nn.conv2d_transpose": (nn.conv2d_transpose, (1, 4, 5, 5), (4, "c", 3, 3)),
    "nn.conv2d": (nn.conv2d, (1, "c", 5, 5), (4, "c", 3, 3)),
    "einsum": (lambda x, w: op.einsum([x, w], "ij,jk->ik"), (4, 8), (8, 8)),
    "call_tir": (norm_as_a_kernel, (4, 8), (8,)),
    "split": (gated_by_a_split, (4, 8), (8, 24)),
}


@pytest.mark.usefixtures("heavy_only")
@pytest.mark.parametrize("operator", LEFT)
def test_heavy_work_that_stays_with_tvm_is_listed(operator):
    body, *shapes = LEFT[operator]
    report = byoc.explain(module(lambda *args: body(*args), *shapes))
    (row,) = report.left_behind
    assert (row.operator, row.refused_for) == (operator, ())
    assert row.reason in str(report)


@pytest.mark.parametrize("operator", ["split", "nn.conv2d"])
def test_other_spellings_are_right(operator):
    body, *shapes = LEFT[operator]
    assert_right_values(module(lambda *args: body(*args), *shapes), "cpu", [{"c": 3}], 4e-3)


def test_explain_names_what_compile_refuses():
    mod = module(lambda x: op.unique(op.exp(x)), (8,), dtype="float32")
    report = byoc.explain(mod)
    content = json.loads(report.to_json())
    (row,) = content["left_behind"]
    assert (content["version"], row["operator"], row["refused_for"]) == (1, "unique", ["gpu"])
    assert "refused" in str(report)
    with pytest.raises(byoc.ByocError) as caught:
        byoc.compile(mod, "sm_90a")
    assert row["reason"] in str(caught.value)


@pytest.mark.usefixtures("heavy_only")
def test_a_failure_inside_tvm_names_its_binding(monkeypatch):
    def broken(mod, *rest, real=bytecode.to_bytecode_form):
        if any("cos" in var.name_hint for var in mod.get_global_vars()):
            raise tvm.error.InternalError("Check failed: (x != nullptr) is false")
        return real(mod, *rest)

    def body(x):
        return op.tan(relax.BlockBuilder.current().emit(op.cos(op.sin(x)), "angle"))

    monkeypatch.setattr(bytecode, "to_bytecode_form", broken)
    with pytest.raises(byoc.ByocError) as caught:
        byoc.compile(module(body, ("n", 8), dtype="float32"), "cpu")
    assert str(caught.value) == (
        "cannot compile cos on float32 (n, 8), which gives angle in main: "
        "TVM's virtual machine cannot run it"
    )
    assert "Check failed" in str(caught.value.__cause__)


@pytest.mark.parametrize("work", [byoc.explain, byoc.partition_for_cutlass])
def test_a_failure_in_the_partitioner_names_its_binding(work, monkeypatch):
    def broken(graph, *rest, real=partitioner.select):
        assert not graph.by_op["sin"]
        return real(graph, *rest)

    monkeypatch.setattr(partitioner, "select", broken)
    with pytest.raises(byoc.ByocError, match=r"sin on float16 \(8\), which gives lv1 in main"):
        work(module(lambda x: op.exp(op.sin(op.cos(x))), (8,)))


def test_a_module_that_is_not_well_formed():
    x, stray = (relax.Var(name, relax.TensorType([8], "float32")) for name in ("x", "stray"))
    body = relax.BlockBuilder().normalize(relax.SeqExpr([], x + stray))
    main = relax.Function([x], body).with_attr("global_symbol", "main")
    with pytest.raises(byoc.ByocError, match="the function main reads stray"):
        byoc.compile(tvm.IRModule({"main": main}), "cpu")


def test_regions_of_a_back_end_that_is_not_there():
    pattern = relax.dpl.is_op("relax.exp")(relax.dpl.wildcard())
    parts = byoc.partition(module(lambda x: op.exp(x), (8,)), [("absent.exp", pattern)])
    with pytest.raises(byoc.ByocError, match=r"relax\.ext\.absent is missing"):
        byoc.compile(parts, "cpu")


def test_kernels_that_do_not_fuse_are_built_apart(monkeypatch, caplog):
    def broken(_mod):
        raise tvm.error.InternalError("Check failed")

    monkeypatch.setattr(fusion, "steps", lambda: [broken])
    assert_right_values(module(lambda x: op.exp(op.sin(x)), (8,), dtype="float32"), "cpu")
    assert caplog.messages == ["no kernels are fused, since TVM cannot fuse its kernels"]
