"""`byoc codegen`'s folder builds by itself, and its library answers a C program."""

import ctypes.util
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import onnx
import pytest
import tvm
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper
from tvm.relax import op

from byoc import ccl
from byoc.codegen.standalone import folder, interface
from byoc.codegen.toolchain import compilers
from byoc.commands.cli import main
from tests.support.graphs import module
from tests.support.recording_card import calls, recorded

X, W = 'x "1" $(touch made) */ \\\n#error é 重 ??/', "w\\"
AWKWARD = "a b $(touch made) `touch made` \"'*é\n#;%"
OK, BAD_ARGUMENT, WRONG_CARD, FAILED = range(4)
STRICT_C = ["cc", "-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror"]


def make(where, *arguments, **environment):
    """With nothing of Python's, TVM's or this package's in the environment."""
    environment = {"PATH": os.defpath, **environment}
    command = ["make", "-C", where, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """It is written in one awkward place, and built in another."""
    root = tmp_path_factory.mktemp("folder")
    shapes = {X: ["rows\n*/", 64], W: [64, 32], "y": ["rows\n*/", 32]}
    x, w, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT16, s) for n, s in shapes.items())
    nodes = [helper.make_node("MatMul", [X, W], ["p"]), helper.make_node("Relu", ["p"], ["y"])]
    onnx.save(helper.make_model(helper.make_graph(nodes, "g", [x, w], [y])), root / "$ small!.onnx")
    first, moved = root / AWKWARD / "first", root / AWKWARD / AWKWARD
    assert main(["codegen", str(root / "$ small!.onnx"), "--arch", "sm_80", "-o", str(first)]) == 0
    first.rename(moved)
    done = make(moved)
    assert done.returncode == 0, done.stderr
    assert not list(root.rglob("made"))
    return moved


@pytest.fixture(scope="module")
def program(built):
    source = Path(__file__).with_name("checks.c")
    flags = ["-I.", "-L.", "-lsmall_kernels", "-Wl,-rpath,$ORIGIN"]
    subprocess.run([*STRICT_C, source, "-o", "checks", *flags], cwd=built, check=True)
    return built / "checks"


def answers(events):
    return {
        e["case"]: (e["status"], bytes.fromhex(e["why"]).decode()) for e in events if "case" in e
    }


def test_each_call_gets_its_status_and_a_message_with_the_tensors_name(program):
    events = recorded([program], cards=(86, 75))
    found, region = answers(events), "fused_cutlass_matmul_0: "
    (y,) = re.findall(r'out0 .*"(.*)"', program.with_name("small_kernels.h").read_text("utf-8"))
    assert found.pop("past the kernel's limit")[0] == BAD_ARGUMENT
    assert found.pop("absent card")[0] == FAILED
    assert found == {
        **dict.fromkeys(["good", "empty", "adjacent"], (OK, "")),
        "null": (BAD_ARGUMENT, f"{region}in0 ({X}) is null"),
        "unaligned": (
            BAD_ARGUMENT,
            f"{region}out0 ({y}) must start at an address aligned to 16 bytes",
        ),
        "negative": (BAD_ARGUMENT, f"{region}s0 is negative: -1"),
        "huge": (BAD_ARGUMENT, f"{region}in0 ({X}) is too large: the limit is 2^48 bytes"),
        "overlapping": (BAD_ARGUMENT, f"{region}out0 ({y}) overlaps in0 ({X})"),
        "no device": (BAD_ARGUMENT, f"{region}there is no device cuda:-1"),
        "old card": (
            WRONG_CARD,
            "this library was built for sm_80, but cuda:1 is an sm_75 card; build it again with "
            "--arch sm_75",
        ),
    }
    assert len(calls(events, "launch")) == 2


@pytest.mark.skipif(ctypes.util.find_library("cuda"), reason="about machines without a driver")
def test_without_a_driver_arguments_are_still_checked(program):
    found = answers(map(json.loads, subprocess.check_output([program]).splitlines()))
    assert found["good"] == (FAILED, "no NVIDIA driver: libcuda.so.1 cannot be loaded")
    assert found["null"][0] == BAD_ARGUMENT


def test_the_library_needs_neither_tvm_nor_a_cuda_library(built):
    listing = subprocess.check_output(
        ["readelf", "-Wd", "--dyn-syms", "libsmall_kernels.so"], cwd=built
    )
    assert b"small_fused_cutlass_matmul_0" in listing
    assert b"tvm" not in listing.lower() and b"cuda" not in listing.lower()


def test_the_header_has_the_models_names(built):
    header = (built / "small_kernels.h").read_text("utf-8")
    assert r'float16[s0, 64] "x \"1\" $(touch made) */ \\\012#error é 重 \?\?/"' in header
    assert 'float16[64, 32] "w\\\\"\n' in header


def test_make_does_nothing_twice_and_cleans_only_what_it_built(built, tmp_path):
    assert make(built, "--question").returncode == 0
    copy = shutil.copytree(built, tmp_path / "copy")
    assert make(copy, "clean").returncode == 0
    gone = {path.name for path in built.iterdir()} - {path.name for path in copy.iterdir()}
    assert {Path(name).suffix for name in gone} == {".fatbin", ".so"}


def test_make_takes_the_nvcc_that_a_build_would(built, tmp_path):
    def named(place, version):
        (path := tmp_path / place / "bin/nvcc").parent.mkdir(parents=True)
        path.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release 1, V{version}'\n")
        path.chmod(0o755)
        return path

    def refusal(**environment):
        return make(copy, "--always-make", **environment).stderr

    copy = shutil.copytree(built, tmp_path / "copy")
    chosen, home = named(AWKWARD, "12.3.107"), named("home", "11.8.89")
    assert f"{chosen} is not nvcc 12.4 or later" in refusal(BYOC_NVCC=str(chosen))
    assert "BYOC_NVCC names absent, which is no program" in refusal(BYOC_NVCC="absent")
    script = (copy / "compile.sh").read_text()
    (copy / "compile.sh").write_text(script.replace(str(compilers.find_nvcc().path), "/gone", 1))
    assert f"{home} is not nvcc" in refusal(CUDA_HOME=str(home.parents[1]))


def test_any_text_comes_back_from_a_c_string_and_ends_no_comment(tmp_path):
    texts = []
    letters = st.characters(exclude_characters="\0") | st.sampled_from('\\"?/*\n\r7\u202e')
    given(st.text(letters))(lambda text: texts.append(text))()
    lines = [f"// {q}\nfputs({q}, stdout); putchar(0);\n" for q in map(interface.quoted, texts)]
    source = f"#include <stdio.h>\nint main(void) {{\n{''.join(lines)}}}\n"
    (tmp_path / "a.c").write_text(source, "utf-8")
    subprocess.run([*STRICT_C, "a.c"], cwd=tmp_path, check=True)
    printed = subprocess.check_output([tmp_path / "a.out"]).decode(errors="surrogatepass")
    assert printed.split("\0")[:-1] == texts


def test_any_files_name_gives_a_prefix():
    names = {"a.b-c": "a_b_c", "7b": "model_7b", "模型": "model", "_x é": "x", "z" * 200: "z" * 64}
    assert {name: folder.prefix_from(name) for name in names} == names


@pytest.fixture
def saved(tmp_path):
    def save(body):
        mod = module(body, (8, 64), (64, 32))
        (tmp_path / "m.json").write_text(tvm.ir.save_json(mod))
        return tmp_path / "m.json", "--arch", "sm_80", "-o", tmp_path / "out"

    return save


def test_a_collective_is_left_to_the_caller_and_its_matmul_is_not(run, saved, tmp_path):
    status, _, err = run("codegen", *saved(lambda x, w: ccl.all_reduce(op.matmul(x, w))))
    assert (status, err) == (0, "byoc: collectives get no entry point; model.txt shows them\n")
    assert "m_fused_cutlass_matmul_0(" in (tmp_path / "out/m_kernels.h").read_text()
    assert "R.ccl.allreduce" in (tmp_path / "out/model.txt").read_text()
    assert not (tmp_path / "out/byoc/collective.h").exists()


def test_it_replaces_its_own_files_and_not_a_users_makefile(run, saved, tmp_path):
    arguments = saved(op.matmul)
    assert run("codegen", *arguments)[0] == run("codegen", *arguments)[0] == 0
    (tmp_path / "out/Makefile").write_text("mine:\n")
    status, out, err = run("codegen", *arguments)
    assert (status, out, (tmp_path / "out/Makefile").read_text()) == (1, "", "mine:\n")
    assert "Makefile is not from tvm-byoc" in err


def test_a_name_that_c_cannot_take_is_refused(run, saved, tmp_path):
    status, _, err = run("codegen", *saved(op.matmul), "--name", "my-model")
    assert status == 1 and "must be a letter" in err and not (tmp_path / "out").exists()
