"""`--weights`."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import byoc

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from tests.support import outside

BUILD = ("build", "m.onnx", "--arch", "cpu", "-o", "m.so", "--weights")
RELAX = """@R.function
def main(x: R.Tensor((2, 8), "float32"), w: R.Tensor((8, "n"), "float32")):
    R.func_attr({"num_input": 1})
    return R.matmul(x, w)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    outside.saved(tmp_path)
    save_file(outside.tensors(1), "other.safetensors")
    np.save("x.npy", outside.X)
    (tmp_path / "m.py").write_text(RELAX)
    return tmp_path


def test_build_once_and_run_with_other_weights(run, folder):
    byoc.save_weights("m.onnx", "w.safetensors")  # its own file may be replaced
    assert run(*BUILD, "w.safetensors")[:2] == (0, "w.safetensors\nm.so\n")
    np.testing.assert_equal(load_file("w.safetensors"), outside.tensors(0))
    library = (folder / "m.so").read_bytes()
    weights = [value for name, value in outside.tensors(0).items() if name != "rows"]
    assert not any(value.ravel()[0].tobytes() in library for value in weights)
    options = ("--weights", "other.safetensors", "--input", "x=x.npy", "-o", "y.npz")
    # As a process of its own it does without PyTorch, which is as large as some weights.
    command = [sys.executable, "-X", "importtime", "-m", "byoc", "run", "m.so", *options]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert (result.returncode, "torch._C" in result.stderr) == (0, False)
    outside.assert_result(np.load("y.npz")["output0"], outside.tensors(1))
    assert "give their file with --weights" in run("run", "m.so")[2]


def test_a_model_is_run_and_checked_with_other_weights(run):
    options = ("--weights", "other.safetensors", "--dtype", "float16", "--size", "batch=2")
    status, _, err = run("run", "m.onnx", "--arch", "cpu", "--check", *options)
    assert (status, "agree with TVM" in err) == (0, True)


def test_a_relax_modules_weights_are_behind_num_input(run):
    save_file({"w": np.zeros((8, 5), "float32")}, "w.safetensors")
    status, out, _ = run("run", "m.py", "--arch", "cpu", "--weights", "w.safetensors")
    assert (status, out.split()[-5:]) == (0, ["(2,", "5)", "0", "0", "0"])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((*BUILD, "other.safetensors"), "which byoc did not write"),
        ((*BUILD, "m.data"), "would overwrite m.data"),
        ((*BUILD, "m.onnx"), "would overwrite the model"),
        ((*BUILD, "m.so"), "another output"),
        ((*BUILD, "."), "is a folder"),
        (("build", "m.onnx", "-o", "data.so", "--weights", "w"), "a file that the model reads"),
        (("build", "m.py", "-o", "m.so", "--weights", "w"), "no named values"),
        (("run", "m.onnx", "--weights", ".", "-o", "other.safetensors"), "overwrite the weights"),
        (("run", "m.onnx", "--weights", "gone"), "gone: No such file"),
    ],
)
def test_nothing_is_lost(run, folder, arguments, cause):
    (folder / "data.so").symlink_to("m.data")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    status, out, err = run(*arguments)
    assert (status, out, cause in err) == (1, "", True), err
    assert {file: file.read_bytes() for file in folder.iterdir()} == before
