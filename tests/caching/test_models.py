"""`byoc build` and `byoc run` find a model's library in the cache."""

import logging
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tvm

from byoc.compiler import pipeline
from byoc.frontends.files import loading
from tests.support.devices import on_both

onnx = pytest.importorskip("onnx")
ROOT = Path(__file__).parents[2]
X = np.arange(8, dtype="float32").reshape(2, 4)
SCRIPT = """
from pathlib import Path
FACTOR = float(Path({factor!r}).read_text())

@R.function
def main(x: R.Tensor((2, 4), "float32")):
    return R.cumsum(x * R.const(FACTOR, "float32"), axis=1)
"""


def save(path, factor=1.0, **how):
    """Its result is `factor` times the sums of the input's rows."""
    make, real = onnx.helper, onnx.TensorProto.FLOAT
    weight = onnx.numpy_helper.from_array(np.full((4, 300), factor, "float32"), "w")
    ends = ([make.make_tensor_value_info(n, real, ["n", k])] for n, k in (("x", 4), ("y", 300)))
    graph = make.make_graph([make.make_node("MatMul", ["x", "w"], ["y"])], "g", *ends, [weight])
    path.parent.mkdir(exist_ok=True)
    onnx.save(make.make_model(graph, opset_imports=[make.make_opsetid("", 17)]), path, **how)
    return path


@pytest.fixture
def work(build_cache, monkeypatch):
    """The steps that were taken."""
    steps = []
    for module, name in ((loading, "_read"), (pipeline, "partitioned"), (pipeline, "built")):
        step = getattr(module, name)

        def counted(*args, step=step, name=name):
            steps.append(name)
            return step(*args)

        monkeypatch.setattr(module, name, counted)
    return steps


@pytest.fixture
def result(run, tmp_path):
    np.save(tmp_path / "x.npy", X)

    def last_column(model, *flags):
        files = "--input", f"x={tmp_path / 'x.npy'}", "-o", tmp_path / "y.npz"
        status, _, errors = run("run", model, *files, *flags)
        assert status == 0, errors
        return np.load(tmp_path / "y.npz")["output0"][:, -1].tolist()

    return last_column


@on_both("arch", "cuda")
def test_a_second_command_does_nothing_again(arch, work, result, run, tmp_path):
    model, library = save(tmp_path / "m.onnx"), tmp_path / "m.so"
    assert result(model, "--arch", arch) == [6, 22]
    assert work == ["_read", "partitioned", "built"]
    assert result(model.rename(tmp_path / "moved.onnx"), "--arch", arch, "--seed", 3) == [6, 22]
    assert run("build", tmp_path / "moved.onnx", "--arch", arch, "-o", library)[0] == 0
    assert result(library) == [6, 22] and len(work) == 3


@pytest.mark.parametrize("arch", ["cpu", "sm_80"])
def test_a_second_process_builds_the_same_file_without_tvm(arch, build_cache, run, tmp_path):
    command = ["build", save(tmp_path / "m.onnx"), "--shape", "x=2,4", "--arch", arch, "-o"]
    assert run(*command, first := tmp_path / "first.so")[0] == 0
    program = (
        "import sys; sys.modules['tvm'] = sys.modules['tvm_ffi'] = None;"
        "from byoc.commands.cli import main; sys.exit(main())"
    )
    second = tmp_path / "second.so"
    subprocess.run([sys.executable, "-c", program, *command, second], cwd=ROOT, check=True)
    assert second.read_bytes() == first.read_bytes()
    assert second.stat().st_mode == first.stat().st_mode


def test_weights_flags_and_plugins_count(work, result, tmp_path):
    model, flags = save(tmp_path / "m.onnx"), ["--arch", "cpu"]
    assert result(model, *flags) == [6, 22]
    assert result(save(model, 2.0), *flags) == [12, 44]
    plugin = ["--plugin", ROOT / "examples/own_kernel.py"]
    for more in (["--shape", "x=2,4"], ["--allow-tf32"], plugin):
        assert result(model, *flags, *more) == [12, 44]
    assert work.count("built") == 5


def test_external_data_counts_and_is_not_overwritten(work, result, run, tmp_path):
    how = {"save_as_external_data": True, "location": "data.so"}
    one, two = (save(tmp_path / str(factor) / "m.onnx", factor, **how) for factor in (1.0, 2.0))
    assert one.read_bytes() == two.read_bytes()
    assert [result(m, "--arch", "cpu") for m in (one, two, one)] == [[6, 22], [12, 44], [6, 22]]
    assert work.count("built") == 2
    status, _, errors = run("build", one, "--arch", "cpu", "-o", one.with_name("data.so"))
    assert status == 1 and "would overwrite a file that the model reads" in errors


def test_a_script_is_run_and_found_by_its_module(work, result, tmp_path):
    (model := tmp_path / "m.py").write_text(SCRIPT.format(factor=str(tmp_path / "factor")))
    for factor in (1, 1, 2):
        (tmp_path / "factor").write_text(str(factor))
        assert result(model, "--arch", "cpu") == [6 * factor, 22 * factor]
    assert (work.count("_read"), work.count("built")) == (3, 2)


def test_a_file_that_changes_during_its_build_is_not_stored(work, result, tmp_path, monkeypatch):
    model, read = save(tmp_path / "m.onnx"), loading._read
    with monkeypatch.context() as patch:
        patch.setattr(loading, "_read", lambda *args: save(model, 2.0) and read(*args))
        assert result(model, "--arch", "cpu") == [12, 44]
    assert result(save(model), "--arch", "cpu") == [6, 22]


def test_the_warnings_of_a_build_are_given_again(work, result, tmp_path, monkeypatch, caplog):
    def warning(*args, build=tvm.compile, **kwargs):
        logging.getLogger("byoc").warning("no kernels are %s", "fused")
        return build(*args, **kwargs)

    monkeypatch.setattr(tvm, "compile", warning)
    for _ in range(2):
        result(save(tmp_path / "m.onnx"), "--arch", "cpu")
    assert caplog.messages == ["no kernels are fused"] * 2 and work.count("built") == 1


def test_the_command_shows_and_clears_builds(result, run, tmp_path, monkeypatch):
    monkeypatch.setenv("BYOC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("BYOC_BUILD_CACHE", "1")
    result(save(tmp_path / "m.onnx"), "--arch", "cpu")
    assert "\n1 records of builds" in run("cache")[1]
    assert "removed 1 records of builds" in run("cache", "clear")[1]
    assert "\n0 records of builds, 0.0 MiB of at most 4096 MiB" in run("cache")[1]
