"""One library for several architectures."""

import lzma
import platform
from pathlib import Path

import numpy as np
import pytest
import tvm
from tvm import relax
from tvm.relax import op
from tvm.relax.dpl import is_op, wildcard

import byoc
from byoc.codegen.errors import ByocError
from byoc.codegen.gpu import Gpu
from byoc.compiler import linking
from byoc.compiler.options import Options, resolve_target
from byoc.patterns import PatternRegistryEntry, register_backend, register_patterns
from byoc.runner import Runner
from tests.support.graphs import module
from tests.support.recording_card import calls, recorded_python

BOTH = "sm_80,sm_90a"
CARDS = (80, 86, 90, 100, 75)
# On each card in turn. The first kernel is one of TVM's.
CALLER = """
import json
from tvm.runtime.vm import VirtualMachine

library = tvm.runtime.load_module(sys.argv[1])
print(VirtualMachine(library, tvm.cpu())["byoc_signature"]())
for card in map(tvm.cuda, range(len(os.environ["CARDS"].split()))):
    tensors = [tvm.runtime.empty((64, 64), "float16", card) for _ in range(2)]
    try:
        VirtualMachine(library, card)["main"](*tensors)
    except RuntimeError as error:
        print(json.dumps({"refusal": str(error)}))
"""


def model():
    return module(lambda x, w: op.matmul(op.cumsum(x, axis=0), w), (64, 64), (64, 64))


def outcome(library, cards):
    """The signature, the architectures and kinds of what each card launched, and the refusals."""
    signature, *events = recorded_python(CALLER, library, cards=cards)
    launched = {}
    for launch in calls(events, "launch"):
        kind = launch["kernel"].split("_")[1] if launch["kernel"].startswith("gemm") else "tvm"
        launched.setdefault(cards[launch["card"]], set()).add((launch["arch"], kind))
    return signature, launched, [event["refusal"] for event in events if "refusal" in event]


def check_both(library):
    signature, launched, refusals = outcome(library, CARDS)
    assert (signature["version"], signature["target"]) == (2, BOTH)
    on_hopper = launched.pop(90)
    assert {arch for arch, _ in on_hopper} == {90} and (90, "multistage") not in on_hopper
    assert len(on_hopper) == 2
    assert launched == dict.fromkeys((80, 86, 100), frozenset({(80, "tvm"), (80, "multistage")}))
    assert refusals == [
        f"this library was built for {BOTH}, but cuda:4 is an sm_75 card; build it again with "
        "--arch sm_75"
    ]


def test_each_card_picks_its_code_and_one_that_has_none_is_told(run, tmp_path):
    (tmp_path / "m.json").write_text(tvm.ir.save_json(model()))
    twice = "--arch", "sm_90", "--arch", "sm_80"
    assert run("build", tmp_path / "m.json", *twice, "-o", tmp_path / "m.so")[0] == 0
    check_both(tmp_path / "m.so")


def stored(name, folder):
    if platform.machine() != "x86_64":
        pytest.skip("the stored libraries are for x86-64")
    (folder / "m.so").write_bytes(lzma.decompress(Path(__file__).with_name(name).read_bytes()))
    return folder / "m.so"


def test_a_stored_library_of_two_architectures_opens(tmp_path):
    check_both(stored("two_architectures_v2.so.xz", tmp_path))


def test_a_stored_library_of_one_architecture_opens(tmp_path):
    signature, launched, refusals = outcome(stored("one_architecture_v1.so.xz", tmp_path), (80,))
    assert (signature["version"], signature["target"], refusals) == (1, "sm_80", [])
    assert launched == {80: {(80, "tvm"), (80, "multistage")}}


def test_a_callers_allocator_is_kept_and_the_card_still_checked(tmp_path):
    executable = byoc.compile(model(), BOTH, allocator="test.allocate")
    assert "test.allocate" in executable.as_text() and "byoc_allocate" not in executable.as_text()
    assert "byoc_enter" in executable.as_text()


@pytest.mark.parametrize(
    "given",
    [
        "sm_90a,sm_80", " SM80 , 90 ,", "sm_80 sm_90", "80;90", "sm_80,sm_90,sm_90a",
        ["sm_90a", "sm_80"], ("sm_80,sm_90", "80"), [{"kind": "cuda", "arch": "sm_80"}, "sm_90"],
    ],
    ids=str,
)  # fmt: skip
def test_spellings(given):
    assert resolve_target(given) == BOTH


def test_the_order_is_by_number_and_one_architecture_stays_one():
    assert resolve_target("sm_100,sm_90,sm_86") == "sm_86,sm_90a,sm_100"
    assert resolve_target("sm_90,sm_90a") == resolve_target(["90"]) == "sm_90a"
    assert resolve_target("cpu,cpu") == "cpu"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("sm_80,cpu", "for the cpu or for GPUs"),
        ("sm_80,sm_70", "'sm_70'"),
        ([], "empty"),
        (",", "','"),
    ],
)
def test_a_bad_list_is_refused(given, cause):
    with pytest.raises(ByocError, match=cause):
        resolve_target(given)


@pytest.mark.parametrize(
    ("capability", "picked"),
    [(80, None), (89, "sm_86"), (90, "sm_90a"), (100, "sm_86"), (121, "sm_120")],
)
def test_a_card_picks_the_newest_that_it_runs_and_is_tuned_for_that(
    capability, picked, monkeypatch
):
    card, target = Gpu("Card", capability, 1, 1), "sm_86,sm_90a,sm_120"
    monkeypatch.setattr("byoc.codegen.gpu.local_gpu", lambda: card)
    assert (card.picks(target), card.runs(target)) == (picked, picked is not None)
    assert Options(target).settings().arch == (picked or "sm_120")


def test_another_back_end_takes_no_part_and_the_report_says_why():
    entry = PatternRegistryEntry("other.sum", is_op("relax.cumsum")(wildcard()), {})
    register_backend("other", ["cuda"])
    register_patterns([entry])
    assert not Options("sm_80").left_out()
    assert "one architecture at a time" in Options(BOTH).left_out()[entry]
    tvm.register_global_func("relax.ext.other", lambda *_: [], override=True)
    with pytest.raises(ByocError, match="regions for other, which builds for one architecture"):
        linking.linked(byoc.partition(model(), [entry]), {}, Options(BOTH))


def test_run_codegen_takes_several_also_for_merged_regions_with_constants(tmp_path):
    w = relax.const(np.eye(64, dtype="float16"))
    mod = module(lambda x: op.matmul(op.matmul(x, w), x), (64, 64))
    parts = byoc.partition_for_cutlass(mod, annotate_codegen=False, bind_constants=True)
    merged = relax.transform.MergeCompositeFunctions()(parts)
    built = relax.transform.RunCodegen({"cutlass": {"arch": ["sm_80", "sm_90a"]}})(merged)
    built.attrs["external_mods"][0].write_to_file(str(tmp_path / "code.o"))
    code = (tmp_path / "code.o").read_bytes()
    assert all(name in code for name in (b"sm_80_constant_", b"sm_90a_constant_", b"_part_1"))


@pytest.mark.gpu
@pytest.mark.parametrize("target", [BOTH, "sm_80,sm_86", "sm_80,sm_120"])
def test_values(target):
    x, w = np.random.default_rng(0).integers(-1, 2, (2, 64, 64)).astype("float16")
    (got,) = Runner(byoc.compile(model(), target))(x, w)
    np.testing.assert_array_equal(got, x.astype(int).cumsum(0) @ w.astype(int))
