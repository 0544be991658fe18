import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm

import byoc
from byoc.codegen.gpu import local_gpu
from byoc.codegen.toolchain import compilers
from byoc.runner import Runner
from tests.support.cases import CASES
from tests.support.graphs import module
from tests.support.reference import assert_close

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/mlp.py"
no_gpu = pytest.mark.skipif(local_gpu() is not None, reason="about machines without a GPU")


@pytest.fixture
def model(tmp_path):
    path = tmp_path / "my modèle.json"
    path.write_text(tvm.ir.save_json(CASES["2d"].module()))
    return path


def python(program, *arguments, cwd=None, **environment):
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        **environment,
    }
    # tvm_ffi imports PyTorch if it can, which takes seconds.
    program = f"import sys; sys.modules['torch'] = None; {program}"
    command = [sys.executable, "-c", program, *map(str, arguments)]
    return subprocess.run(
        command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=600
    )


def test_help_does_not_import_tvm():
    result = python(
        "import atexit, sys; from byoc.commands.cli import main;"
        "atexit.register(lambda: print([m for m in sys.modules if m.startswith('tvm')]));"
        "main(['--help'])"
    )
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "[]")


def test_importing_byoc_first_is_enough_for_run_codegen(model, tmp_path):
    parts = tmp_path / "parts.json"
    parts.write_text(tvm.ir.save_json(byoc.partition_for_cutlass(byoc.load(model))))
    result = python(
        "import sys, byoc, tvm; parts = tvm.ir.load_json(open(sys.argv[1]).read());"
        "mod = tvm.relax.transform.RunCodegen({'cutlass': {'sm': 80}})(parts);"
        "print(mod.attrs['external_mods'][0].kind)",
        parts,
    )
    assert result.stdout == "static_library\n", result.stderr


def test_explain(run):
    status, out, _ = run("explain", EXAMPLE, "--json")
    patterns = [region["pattern"] for region in json.loads(out)["regions"]]
    assert (status, patterns) == (0, ["cutlass.matmul_gated", "cutlass.matmul", "cutlass.reduce"])
    assert "M s0, N 688, K 256; silu, multiply" in run("explain", EXAMPLE)[1]


def test_codegen_writes_all_that_its_kernels_include(run, model, tmp_path):
    assert run("codegen", model, "--arch", "sm_80", "-o", tmp_path / "out")[0] == 0
    (source,) = (tmp_path / "out").glob("*.cu")
    nvcc = [compilers.find_nvcc().path, "-E", "-std=c++17", f"-I{compilers.cutlass_include_dir()}"]
    assert (
        subprocess.run([*nvcc, f"-I{source.parent}", source], capture_output=True).returncode == 0
    )
    assert "BYOC_REGION(fused_cutlass_matmul_0)" in (tmp_path / "out/regions.cc").read_text()


def test_a_cpu_library_runs_without_tvms_compiler(run, model, tmp_path):
    library, results = tmp_path / "a b/model.so", tmp_path / "results.npz"
    assert run("build", model, "--arch", "cpu", "-o", library)[:2] == (0, f"{library}\n")
    rng = np.random.default_rng(0)
    a, w = (rng.standard_normal(shape).astype("float16") for shape in ((200, 136), (136, 264)))
    np.save(tmp_path / "a.npy", a), np.save(tmp_path / "w.npy", w)
    result = python(
        "import sys; from byoc.commands.cli import main; sys.exit(main())",
        *("run", library, "--input", "a=a.npy", "--input", "w=w.npy", "-o", results),
        cwd=tmp_path,
        TVM_USE_RUNTIME_LIB="1",
    )
    assert result.stderr == "running on the CPU back end\n"
    assert_close(np.load(results)["output0"], a.astype(float) @ w)


def test_a_library_with_an_empty_constant_loads(tmp_path):
    def body(x):
        nothing = tvm.relax.const(np.zeros((4, 0), "float16"))
        return tvm.relax.op.matmul(nothing, x), nothing

    byoc.compile(module(body, (0, 8)), "cpu").export_library(str(tmp_path / "m.so"))
    built = Runner(tvm.runtime.load_module(str(tmp_path / "m.so")))
    product, nothing = built(np.zeros((0, 8), "float16"))
    assert (product.tolist(), nothing.shape) == ([[0] * 8] * 4, (4, 0))


def test_a_gpu_library_holds_machine_code_only(run, tmp_path):
    model, library = tmp_path / "m.json", tmp_path / "m.so"
    model.write_text(tvm.ir.save_json(CASES["product_also_returned"].module()))
    assert run("build", model, "--arch", "sm_80", "-o", library)[0] == 0
    content = library.read_bytes()
    assert content.count(bytes.fromhex("50ed55ba")) == 2  # a fatbin's magic number
    assert b"__global__" not in content
    assert b"libcudart" not in content


@pytest.mark.gpu
def test_a_gpu_library_runs_with_tvms_runtime_alone(run, tmp_path):
    model, library = tmp_path / "m.json", tmp_path / "m.so"
    model.write_text(tvm.ir.save_json(CASES["product_also_returned"].module()))
    assert run("build", model, "-o", library)[0] == 0
    result = python(
        "import sys; sys.modules['byoc'] = None;"
        "import ctypes, numpy, tvm; from tvm.runtime.vm import VirtualMachine;"
        "ctypes.CDLL(tvm.__path__[0] + '/lib/libtvm_runtime_cuda.so');"
        "vm = VirtualMachine(tvm.runtime.load_module(sys.argv[1]), tvm.cuda());"
        "ones = lambda *shape: tvm.runtime.tensor(numpy.ones(shape, 'float16'), tvm.cuda());"
        "print(vm['main'](ones(4, 8), ones(8, 16))[1].numpy().sum())",
        library,
        TVM_USE_RUNTIME_LIB="1",
    )
    assert result.stdout == "512.0\n", result.stderr


def test_run_with_random_inputs(run):
    status, out, _ = run("run", EXAMPLE, "--arch", "cpu", "--size", "tokens=3")
    assert status == 0
    assert "(3, 256)" in out


def test_the_example_back_end():
    program = "import runpy, sys; runpy.run_path(sys.argv[1])"
    result = python(program, ROOT / "examples/own_back_end.py")
    assert "the offset is not the constant 1" in result.stdout, result.stderr
    assert result.stdout.endswith("[-0.273 -0.2    0.     0.2    0.273]\n")


def test_the_quick_start(tmp_path):
    program = "import runpy, sys; runpy.run_path(sys.argv[1])"
    result = python(program, ROOT / "examples/quickstart.py", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert f"Running on {local_gpu().name if local_gpu() else 'the CPU back end'}" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["explain", "absent.py"], "absent.py: No such file"),
        (["build", EXAMPLE, "--arch", "sm_70", "-o", "m.so"], "cannot build for 'sm_70'"),
        (["build", EXAMPLE, "--arch", "cpu", "-o", "m.txt"], "ends in .so"),
        (["codegen", EXAMPLE, "--arch", "cpu", "-o", "out"], "the cpu target has none"),
        (["run", EXAMPLE, "--arch", "cpu"], "add --size tokens=N"),
        (["run", EXAMPLE, "--arch", "cpu", "--input", "y=y.npy"], "there is no parameter y"),
        (["run", EXAMPLE, "--arch", "cpu", "--function", "f"], "there is no function f"),
        pytest.param(["run", EXAMPLE, "--arch", "sm_80"], "sm_80 runs on a GPU", marks=no_gpu),
        pytest.param(["build", EXAMPLE, "-o", "m.so"], "no GPU, so name a target", marks=no_gpu),
        (
            ["run", EXAMPLE, "--arch", "cpu", "--size", "n=1"],
            "no symbolic size n; there are tokens",
        ),
        (["run", EXAMPLE, "--arch", "cpu", "--size", f"tokens={10**12}"], "out of memory"),
        (["run", EXAMPLE, "-o", "."], "is a folder"),
        (
            ["build", EXAMPLE, "--arch", "sm_80", "--records", EXAMPLE, "-o", "m.so"],
            "not a database",
        ),
        (["bench", EXAMPLE], "add --size tokens=N"),
        (["bench", EXAMPLE, "--function", "f"], "there is no function f"),
        pytest.param(["bench", EXAMPLE, "--size", "tokens=8"], "needs a GPU", marks=no_gpu),
    ],
)
def test_bad_input_gets_one_line(run, arguments, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n"), list(tmp_path.iterdir())) == (1, "", 1, [])
    assert cause in err


@pytest.mark.parametrize("option", ["--size=tokens=many", "--seed=-1", f"--shape=x={10**20},256"])
def test_bad_usage_exits_with_2(run, option):
    with pytest.raises(SystemExit, match="2"):
        run("run", EXAMPLE, option)


def test_ctrl_c_inside_a_pass_ends_the_command_quietly(run, model, tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(compilers, "device_job", interrupted)
    assert run("build", model, "--arch", "sm_80", "-o", tmp_path / "m.so") == (130, "", "")


def test_an_output_follows_a_link_and_spares_a_pipe(run, model, tmp_path):
    link, pipe = tmp_path / "link", tmp_path / "pipe"
    link.symlink_to("page.html")
    os.mkfifo(pipe)
    assert [run("explain", model, "--html", path)[0] for path in (link, pipe)] == [0, 1]
    assert link.is_symlink() and pipe.is_fifo()
    assert "cutlass.matmul" in (tmp_path / "page.html").read_text()


def test_random_inputs_whose_sizes_are_expressions(run, tmp_path):
    (tmp_path / "m.py").write_text(
        "@R.function\n"
        "def main(x: R.Tensor(('n',), 'int8'), y: R.Tensor(('(n + 1) * 2', 'n // 2'), 'int8')):\n"
        "    return y\n"
    )
    assert "(12, 2)" in run("run", tmp_path / "m.py", "--arch", "cpu", "--size", "n=5")[1]


def test_doctor_names_what_is_missing(run, monkeypatch):
    assert run("doctor")[0] == 0
    monkeypatch.setenv("BYOC_NVCC", "no-such-nvcc")
    monkeypatch.setenv("BYOC_NCCL_LIBRARY", "no-such-nccl")
    status, out, _ = run("doctor")
    assert status == 1
    assert "BYOC_NVCC names no-such-nvcc" in out
    assert "BYOC_NCCL_LIBRARY cannot be loaded" in out


def test_patterns(run):
    assert "cutlass.matmul_gated" in run("patterns")[1]


def test_cache_clear_keeps_tuning_records(run, tmp_path, monkeypatch):
    monkeypatch.setenv("BYOC_CACHE_DIR", str(tmp_path))
    compilers.host_job("").run()
    (tmp_path / "tuning.sqlite").write_text("kept")
    assert "1 compiled files" in run("cache")[1]
    run("cache", "clear")
    assert [path.name for path in tmp_path.iterdir()] == ["tuning.sqlite"]
