"""What the partitioner makes of collectives, and what passes may do to them. It needs one rank."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op
from tvm.script import ir as I
from tvm.script import relax as R

import byoc
from byoc import ccl
from byoc.codegen.families import spec_from_json
from byoc.codegen.spec import to_json
from byoc.codegen.toolchain import compilers
from byoc.patterns import get_patterns_with_prefix
from byoc.runner import Runner
from byoc.runtime import Channel, set_channel
from tests.support.collectives import impure_module, nccl_regions
from tests.support.graphs import checked_partition, let, module, only_spec, plain_tvm, source_of

X, W = (8, 16), (16, 16)


def reduced(x, w):
    return ccl.all_reduce(op.matmul(x, w))


def leaked_partial(x, w):
    partial = let(op.matmul(x, w))
    return ccl.all_reduce(partial), partial


def leaked_gather(x, w):
    whole = let(ccl.all_gather(x, 1))
    return op.matmul(whole, w), whole


def gathered_residual(x, w):
    whole = let(ccl.all_gather(x, 1))
    return op.matmul(whole, w) + whole


def epilogue_behind_a_collective(x, w):
    product = let(op.matmul(let(ccl.all_gather(x, 1)), w))
    return product + let(ccl.all_reduce(op.negative(x)))


def first_used_before_second_is_ready(x, w):
    first = let(op.nn.relu(ccl.all_reduce(x)))
    return first, ccl.all_reduce(op.nn.relu(w))


def third_needs_first(x, w):
    first, second = let(ccl.broadcast(x)), let(ccl.all_reduce(w))
    return ccl.all_reduce(first), second


GRAPHS = {
    "independent": (lambda x, w: (ccl.all_reduce(x), ccl.all_gather(w, 1)), ["group"]),
    "chained": (lambda x, w: ccl.all_reduce(ccl.broadcast(x)), ["broadcast", "all_reduce"]),
    "third needs first": (third_needs_first, ["group", "all_reduce"]),
    "no common place": (first_used_before_second_is_ready, ["all_reduce", "all_reduce"]),
    "reduced": (reduced, ["matmul_all_reduce"]),
    "leaked partial": (leaked_partial, ["all_reduce"]),
    "leaked gather": (leaked_gather, ["all_gather"]),
    "gathered weight": (lambda x, w: op.matmul(x, ccl.all_gather(w, 1)), ["all_gather"]),
    "gathered residual": (gathered_residual, ["all_gather"]),
    "gathered columns": (
        lambda x, w: op.matmul(op.permute_dims(ccl.all_gather(w, 1)), w),
        ["all_gather"],
    ),
    "shard as residual": (
        lambda x, w: op.matmul(ccl.all_gather(x, 1), w) + x,
        ["all_gather_matmul"],
    ),
    "batched": (
        lambda x, w: reduced(op.reshape(x, [2, 8, 8]), op.reshape(w, [2, 8, 16])),
        ["all_reduce"],
    ),
    "would pass a collective": (epilogue_behind_a_collective, ["all_gather", "all_reduce"]),
    "constant": (lambda x, w: x + ccl.all_reduce(relax.const(2, "float16")), ["all_reduce"]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_regions_and_their_values_on_one_rank(name, monkeypatch):
    body, regions = GRAPHS[name]
    mod = module(body, X, W)
    assert nccl_regions(mod) == regions
    checked_partition(mod)
    checked_partition(mod, annotate_codegen=False)
    arrays = [np.random.default_rng(0).integers(-2, 3, s).astype("float16") for s in (X, W)]
    found = Runner(byoc.compile(mod, "cpu"))(*arrays)
    for builder in ccl.__all__:
        monkeypatch.setattr(ccl, builder, lambda x, *_: x)  # One rank keeps what it has.
    for part, wanted in zip(found, plain_tvm(module(body, X, W))(*arrays), strict=True):
        np.testing.assert_array_equal(part, wanted)


def test_a_few_rows_join_their_reduction_rather_than_their_norm():
    mod = module(lambda x, g, w: reduced(op.nn.rms_norm(x, g, [-1]), w), X, X[1:], W)
    assert nccl_regions(mod) == ["matmul_all_reduce"]


def on_two_channels(x, w):
    def named(collective, *args):
        return let(collective(*args, channel="tensor"))

    first, second = named(ccl.all_reduce, x), named(ccl.scatter, w, 1, 1)
    other = let(ccl.all_reduce(x))
    product = op.matmul(named(ccl.all_gather, first + other, 1), second)
    return named(ccl.reduce_scatter, op.matmul(named(ccl.all_to_all, product), w), 1)


def test_a_named_channel_joins_matmuls_and_groups_only_with_itself():
    mod = module(on_two_channels, X, W, dtype="float32")
    regions = ["group", "all_reduce", "all_gather_matmul", "all_to_all", "matmul_reduce_scatter"]
    assert nccl_regions(mod) == regions
    checked_partition(mod)
    x, w = (np.random.default_rng(0).integers(-2, 3, s).astype("float32") for s in (X, W))
    run = Runner(byoc.compile(mod, "cpu"))
    with Channel() as channel:
        set_channel("tensor", channel)
        np.testing.assert_array_equal(run(x, w)[0], 2 * x @ w @ w)
    with pytest.raises(byoc.ByocError, match="no open channel is named 'tensor'"):
        run(x, w)


@pytest.mark.parametrize("place", range(3))
def test_a_call_that_is_alone_joins_no_group(place):
    def body(x):
        calls = [ccl.all_reduce(x, op, channel="tensor") for op in ("sum", "min", "max")]
        return tuple(ccl.alone(call) if at == place else call for at, call in enumerate(calls))

    regions = [["all_reduce", "group"], ["all_reduce"] * 3, ["group", "all_reduce"]]
    assert nccl_regions(module(body, X)) == regions[place]


@pytest.mark.parametrize(("channel", "version"), [(None, 1), ("tensor", 3)])
def test_only_a_named_channel_needs_a_new_format(channel, version):
    spec = only_spec(module(lambda x: ccl.all_reduce(x, channel=channel), X))
    assert to_json(spec).startswith(f"[{version},") and ("channel" in to_json(spec)) == bool(
        channel
    )
    assert spec_from_json(to_json(spec)) == spec


def test_the_report_says_why_a_matmul_stays_apart():
    (row,) = (r for r in byoc.explain(module(leaked_partial, X, W)).regions if "nccl" in r.pattern)
    assert row.notes == ["no nccl.matmul_all_reduce: lv is needed in more than one place"]


def test_a_collective_that_no_engine_runs_is_left_with_a_reason():
    report = byoc.explain(module(lambda x: op.ccl.allreduce(x), (4, "bool")))
    assert [row.reason for row in report.left_behind] == ["all_reduce cannot reduce bool"]


@I.ir_module
class Ring:
    @R.function(pure=False)
    def main(x: R.Tensor((4, 4), "float32")):
        _sent = ccl.send(x, shift=1)
        with R.dataflow():
            meanwhile = R.exp(x)
            R.output(meanwhile)
        received = ccl.recv((4, 4), "float32", shift=-1)
        return received + meanwhile


def test_an_exchange_may_have_work_inside_it_and_survives_printing():
    mod = tvm.script.from_source(Ring.script())
    assert nccl_regions(mod) == ["exchange"]
    checked_partition(mod)
    x = np.arange(16, dtype="float32").reshape(4, 4)
    np.testing.assert_allclose(Runner(byoc.compile(mod, "cpu"))(x)[0], x + np.exp(x), 1e-6)


def calls_after_passes(mod, function="main"):
    """The regions that a function still calls, in order, after TVM's passes have had their way."""
    passes = relax.transform
    mod = passes.RunCodegen({"nccl": {"arch": "sm_80"}})(byoc.partition_for_cutlass(mod))
    for run in (passes.EliminateCommonSubexpr(), passes.DeadCodeElimination()):
        mod = run(mod)
    mod = relax.get_pipeline("zero")(mod)
    return re.findall(r"fused_nccl_([a-z_]+)_\d", mod[function].script())


def test_no_pass_drops_or_merges_a_transfer():
    def body(x):
        let(ccl.send(x, 1))
        let(ccl.send(x, 1))
        let(ccl.end_group())
        return let(ccl.recv(X, "float16", 1)) - let(ccl.recv(X, "float16", 1))

    assert calls_after_passes(impure_module(body, X)) == ["send", "send", "recv", "recv"]


def test_no_pass_drops_or_reorders_a_collective():
    def body(x):
        # FuseOps joins `early` with the sum, and would then move the all-reduce to the front.
        early = let(op.exp(x))
        shared = let(op.negative(ccl.broadcast(x)))
        total = let(early + ccl.all_reduce(op.abs(x)))
        let(ccl.reduce(total))
        return total, shared

    assert calls_after_passes(module(body, X)) == ["broadcast", "all_reduce", "reduce"]


@I.ir_module
class Nested:
    @R.function
    def share(x: R.Tensor((4,), "float32")):
        return R.ccl.broadcast_from_worker0(x)

    @R.function
    def main(x: R.Tensor((4,), "float32"), flag: R.Tensor((), "bool")):
        _ignored = Nested.share(x)
        if flag:
            _unused = R.ccl.allreduce(x)
            y = x
        else:
            y = x + x
        return y


def test_collectives_in_branches_and_callees_stay():
    checked_partition(Nested)
    assert calls_after_passes(Nested) == ["all_reduce"]
    parts = relax.transform.DeadCodeElimination()(byoc.partition_for_cutlass(Nested))
    assert "share(x)" in parts["main"].script()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ccl.reduce(x, "xor"), "takes one of sum"),
        (lambda x: ccl.reduce_scatter(x, 3), "cannot split an axis of 8 among 3"),
        (lambda x: ccl.all_gather(x, 0), "among 0 ranks"),
        (lambda x: ccl.broadcast(x, -1), "rank -1"),
        (lambda x: ccl.scatter(x, 2, axis=2), "with an axis 2"),
        (lambda x: ccl.all_reduce(x, channel=""), "name is printable text"),
        (lambda x: ccl.all_gather(x, 2, channel=1), "name is printable text"),
        (lambda x: ccl.alone(ccl.all_reduce(x)), "built with a channel"),
        (lambda x: ccl.send(x), "either a peer or a shift"),
        (lambda x: ccl.send(x, 1.5), "must be an integer"),
        (lambda x: ccl.all_to_all(np.ones(3)), "takes a Relax tensor"),
    ],
)
def test_builders_name_what_is_wrong(build, message):
    with pytest.raises(byoc.ByocError, match=message):
        build(relax.Var("x", relax.TensorType(X, "float16")))


def test_every_entry_gives_host_code_that_compiles(tmp_path):
    def body(x, w):
        for collective in (ccl.all_reduce, ccl.broadcast, ccl.reduce, ccl.all_to_all):
            x = let(collective(x))
        for collective in (ccl.all_gather, ccl.scatter, ccl.all_gather, ccl.reduce_scatter):
            x = let(collective(x, 2))
        x = let(reduced(x, w))
        x = let(ccl.reduce_scatter(op.matmul(x, w), 2, channel="tensor"))
        x = let(op.matmul(ccl.all_gather(x, 2), w))
        x = let(let(ccl.all_reduce(x)) + let(ccl.broadcast(x)))
        for end_group in (True, False):
            let(ccl.send(x, shift=1))
            let(ccl.end_group() if end_group else x)
            x = let(ccl.recv(X, "float16", shift=-1))
            let(ccl.end_group())
        return x

    mod = impure_module(body, X, W)
    names = {entry.name.removeprefix("nccl.") for entry in get_patterns_with_prefix("nccl.")}
    assert set(nccl_regions(mod)) == names
    library = source_of(mod, "sm_90a")
    assert "byoc/collective.h" in library.files()
    (tmp_path / "image").write_bytes(b"")
    images = {f"{name}.fatbin": tmp_path / "image" for name in library.kernels}
    built = compilers.host_job(library.host_source(), embedded=images).run().read_bytes()
    assert all(f"__tvm_ffi_{symbol}".encode() in built for symbol in library.entries)


def test_the_manual_gives_the_chunk_counts_of_the_model(tmp_path):
    (tmp_path / "table.cc").write_text("""
        #include <cstdio>
        #include "byoc/collective/chunk_model.h"
        using namespace byoc::chunk_model;
        int main() {
          const char* names[] = {"all-reduce", "reduce-scatter", "all-gather"};
          for (int pattern = 0; pattern < 3; ++pattern) {
            for (int rows : {256, 4096, 32768}) {
              std::printf("| %s | %d |", names[pattern], rows);
              for (int ranks = 2; ranks <= 64; ranks *= 2)
                std::printf(" %d |", best_chunks(Pattern(pattern), {rows, 8192, 2}, ranks));
              std::printf("\\n");
            }
          }
          std::printf("\\n");
          const byoc::ccl::Link links[] = {{10, 450e3}, {10, 100e3}, {30, 20e3}, {500, 100e3}};
          for (const auto link : links) {
            std::printf("| %g | %g |", link.latency, link.bandwidth / 1e3);
            for (int rows : {256, 4096, 32768})
              std::printf(" %d |", best_chunks(Pattern::kAllReduce, {rows, 8192, 2}, 4, link));
            std::printf("\\n");
          }
        }""")
    command = [compilers.find_cxx(), f"-I{compilers.INCLUDE_DIR}", "table.cc", "-o", "table"]
    subprocess.run(command, cwd=tmp_path, check=True)
    tables = subprocess.check_output([tmp_path / "table"], text=True).strip().split("\n\n")
    assert [len(table.splitlines()) for table in tables] == [9, 4]
    for table in tables:
        assert table in (Path(__file__).parents[3] / "docs/overlap.md").read_text(), table


def test_attention_stores_what_a_collective_region_reads_through_a_view():
    def body(q, k, v, w):
        weights = op.nn.softmax(op.matmul(q, op.permute_dims(k, [0, 2, 1])))
        heads_last = op.permute_dims(op.matmul(weights, v), [1, 0, 2])
        return reduced(op.reshape(heads_last, (8, 16)), w)

    mod = module(body, *[(2, 8, 8)] * 3, W, dtype="float32")
    checked_partition(mod)
    patterns = [row.pattern for row in byoc.explain(mod).regions]
    assert patterns == ["cutlass.attention", "nccl.matmul_all_reduce"]
