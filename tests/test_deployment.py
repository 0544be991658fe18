"""The examples of docs/deployment.md run as they stand, and so does the C++ program."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import byoc
from byoc.codegen.gpu import local_gpu
from byoc.patterns import registry, remove_patterns
from tests.support.devices import both_targets

pytest.importorskip("torch")
pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from tests.support import outside

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """It has `examples/cpp`, built."""
    folder = tmp_path_factory.mktemp("a b")
    shutil.copytree(ROOT / "examples/cpp", folder / "examples/cpp")
    options = ["--always-make", f"PYTHON={sys.executable}", "CXXFLAGS=-Wall -Werror"]
    subprocess.run(["make", "-C", folder / "examples/cpp", *options], check=True, timeout=600)
    return folder


@pytest.mark.filterwarnings("ignore")
@both_targets
def test_the_page(root, tmp_path, monkeypatch, run, target):
    page = (ROOT / "docs/deployment.md").read_text().replace("sm_90a", target or local_gpu().arch)
    if target == "cpu":
        page = page.replace("tvm.cuda()", "tvm.cpu()")
        remove_patterns([entry.name for entry in registry.current().entries])
    (tmp_path / "examples").symlink_to(root / "examples")
    monkeypatch.chdir(tmp_path)
    names = {}
    for language, block in re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        if language == "python":
            exec(block, names)
            continue
        for program, *arguments in map(shlex.split, block.splitlines()):
            if program == "byoc":
                status, _, err = run(*arguments)
                assert status == 0, err
            else:
                subprocess.run([program, *arguments], check=True, timeout=600)
    assert names["y"].shape == load_file("outputs.safetensors")["output0"].shape == (8, 16)


def built(folder, target):
    mod = byoc.load(outside.saved(folder), dtype="float16", weights_outside=True)
    patterns = [] if target == "cpu" else None
    byoc.compile(mod, target, patterns=patterns).export_library(str(folder / "m.so"))
    save_file({"x": outside.X.astype("float16")}, folder / "x.safetensors")
    return folder


@pytest.fixture(scope="module")
def for_cpu(tmp_path_factory):
    return built(tmp_path_factory.mktemp("built"), "cpu")


def run_model(root, folder, weights, outputs):
    command = [root / "examples/cpp/run_model", "m.so", weights, "x.safetensors", outputs]
    return subprocess.run(command, cwd=folder, env={}, capture_output=True, text=True, timeout=600)


@both_targets
def test_the_program_prepares_a_sharded_checkpoint(root, for_cpu, tmp_path, target):
    folder, tensors = for_cpu if target == "cpu" else built(tmp_path, target), outside.tensors(1)
    places = {name: f"{at}.safetensors" for at, name in enumerate(tensors)}
    for name, shard in places.items():
        save_file({name: tensors[name], f"{name}.extra": np.ones(3)}, tmp_path / shard)
    (tmp_path / "index.json").write_text(json.dumps({"weight_map": places}))
    result = run_model(root, folder, tmp_path / "index.json", tmp_path / "y")
    assert result.returncode == 0, result.stderr
    outside.assert_result(load_file(tmp_path / "y")["output0"], tensors, 4e-3)


@pytest.mark.parametrize("name", outside.FAULTS)
def test_the_program_names_a_tensor_that_does_not_fit(root, for_cpu, tmp_path, name):
    save_file(outside.faulty(name), tmp_path / "w")
    result = run_model(root, for_cpu, tmp_path / "w", tmp_path / "y")
    assert result.returncode == 1 and re.search(outside.FAULTS[name][1], result.stderr)


def test_the_program_spares_its_inputs_and_refuses_a_short_file(root, for_cpu, tmp_path):
    save_file(outside.tensors(1), file := tmp_path / "w")
    data = file.read_bytes()
    assert "cannot make the new file" in run_model(root, for_cpu, file, file).stderr
    assert file.read_bytes() == data
    for length in (3, 30, len(data) - 1):
        file.write_bytes(data[:length])
        assert "cut short" in run_model(root, for_cpu, file, tmp_path / "y").stderr
