"""The command's files: none is overwritten, a damaged one is named, any spelling works."""

import io
import os
import shutil
import zipfile
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm.relax import op

import byoc
from byoc.codegen.gpu import local_gpu
from byoc.codegen.toolchain import compilers
from byoc.codegen.tuning.records import Records
from tests.support.graphs import module

MOD = module(lambda x, w: op.matmul(x, w), (3, 8), (8, 8), dtype="float32")
X, W = np.arange(24, dtype="float32").reshape(3, 8), np.eye(8, dtype="float32")[::-1]
CPU, AMPERE = ("--arch", "cpu"), ("--arch", "sm_80")


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    (folder / "m.json").write_text(tvm.ir.save_json(MOD))
    (folder / "m.py").write_text(f"import numpy; numpy.load('w.npy')\n{MOD.script()}")
    byoc.compile(MOD, "cpu").export_library(str(folder / "m.so"))
    np.save(folder / "x.npy", X), np.save(folder / "w.npy", W)
    np.savez(folder / "both.npz", X, W)
    Records(folder / "records.so", create=True)
    return folder


@pytest.fixture(autouse=True)
def among_the_files(originals, tmp_path, monkeypatch):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(run, arguments, cause):
    before = contents()
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (1, "", 1), err
    assert cause in err
    assert contents() == before


def result_of(run, model, x="x.npy"):
    given = "--input", f"x={x}", "--input", "w=w.npy"
    status, _, err = run("run", model, *CPU, *given, "-o", "out.npz")
    assert status == 0, err
    return np.load("out.npz")["output0"]


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("arguments", "victim", "role"),
    [
        (["explain", "m.json", "--html"], "m.json", "the model"),
        (["build", "m.json", *CPU, "-o"], "m.json", "the model"),
        (["run", "m.so", "-o"], "m.so", "the model"),
        (["run", "m.so", "--input", "x=x.npy", "-o"], "x.npy", "the --input x"),
        (["build", "m.json", *AMPERE, "--records", "records.so", "-o"], "records.so", "the tuning"),
        (["run", "m.py", *CPU, "-o"], "w.npy", "a file that the model reads"),
        (["bench", "m.json", "--tune", "--records"], "m.json", "the model"),
    ],
)
def test_no_output_replaces_an_input(run, arguments, victim, role, link):
    link(victim, "link.so")
    os.symlink(".", "here")
    for output in ("link.so", "here/link.so", *[victim] * ("build" not in arguments)):
        assert_refused(run, [*arguments, output], f"would overwrite {role}")


def test_no_output_replaces_external_data(run):
    onnx = pytest.importorskip("onnx")
    x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, X.shape) for n in "xy")
    nodes = [onnx.helper.make_node("MatMul", ["x", "w"], ["y"])]
    graph = onnx.helper.make_graph(nodes, "g", [x], [y], [onnx.numpy_helper.from_array(W, "w")])
    external = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    onnx.save(onnx.helper.make_model(graph), "m.onnx", **external)
    assert_refused(run, ["explain", "m.onnx", "--html", "data"], "a file that the model reads")


def test_two_outputs_are_not_one_file(run):
    arguments = ["build", "m.json", *AMPERE, "--tune", "--records", "new.so", "-o", "./new.so"]
    assert_refused(run, arguments, "would overwrite another output")


@pytest.mark.parametrize(
    ("target", "role"), [("../m.json", "the model"), ("byoc/host/entry.h", "another")]
)
def test_codegen_writes_nothing_if_one_of_its_files_is_taken(run, target, role):
    Path("out/byoc/host").mkdir(parents=True)
    os.symlink(target, "out/regions.cc")
    assert_refused(run, ["codegen", "m.json", *AMPERE, "-o", "out"], f"would overwrite {role}")


def test_an_earlier_output_is_replaced(run):
    for _ in range(2):
        np.testing.assert_array_equal(result_of(run, "m.py"), X @ W)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("m.so", ["run", "cut.so"]),
        ("x.npy", ["run", "m.so", "--input", "x=cut.npy"]),
        ("both.npz", ["run", "m.so", "--input", "x=cut.npz"]),
        ("m.json", ["explain", "cut.json"]),
    ],
)
def test_a_file_that_is_cut_anywhere_says_so(run, name, arguments):
    whole, cut = Path(name).read_bytes(), Path("cut" + Path(name).suffix)
    for size in (1, 3, 5, 7, 9, 40, 70, *np.linspace(100, len(whole) - 1, 12, dtype=int)):
        cut.write_bytes(whole[:size])
        assert_refused(run, arguments, "cut short")


def test_a_library_whose_end_is_zeros(run):
    whole = Path("m.so").read_bytes()
    Path("m.so").write_bytes(whole[:3000].ljust(len(whole), b"\0"))
    assert_refused(run, ["run", "m.so"], "m.so: the library is cut short")


def test_an_archive_that_is_cut_behind_one_inside_it(run):
    inner, outer = io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(inner, "w") as archive:
        archive.writestr("inputs/data.pkl", "")
    with zipfile.ZipFile(outer, "w") as archive:
        archive.writestr("m/data/sample_inputs/model.pt", inner.getvalue())
    Path("m.pt2").write_bytes(outer.getvalue()[:-30])
    assert_refused(run, ["explain", "m.pt2"], "m.pt2: the archive is cut short")


def test_a_pt2_file_behind_a_link_is_left_to_pytorch_only_on_trust(run):
    torch = pytest.importorskip("torch")
    torch.export.save(torch.export.export(torch.nn.Linear(8, 8), (torch.ones(3, 8),)), "blob.pt2")
    os.rename("blob.pt2", "blob")
    os.symlink("blob", "m.pt2")
    with mock.patch.object(torch.export, "load", wraps=torch.export.load) as load:
        for calls, options in enumerate([[], ["--trust"]]):
            assert "cutlass.matmul" in run("explain", "m.pt2", *options)[1]
            assert load.call_count == calls
    whole = Path("blob").read_bytes()
    for size in range(10, len(whole), 200):
        Path("blob").write_bytes(whole[:size])
        assert_refused(run, ["explain", "m.pt2"], "cut short")


def saved(array, **options):
    buffer = io.BytesIO()
    np.save(buffer, array, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"1.0,2.0\n3.0,4.0\n", "such as a CSV"),
        (b"", "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1", "a Git LFS pointer"),
        (saved(np.array([{}]), allow_pickle=True), "Python objects"),
        (saved(X).replace(b"'shape'", b"'sh(pe "), "header is cut short or damaged"),
        (saved(X).replace(b"(3, 8), }" + b" " * 12, b"(3000000000000, 8), }"), "cut short"),
        (saved(X.view([("a", "i2"), ("b", "i2")])), "but x is float32"),
        (saved(X.view("V4")), "but x is float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_input_that_is_no_such_array(run, content, cause):
    Path("given").write_bytes(content)
    assert_refused(run, ["run", "m.so", "--input", "x=given"], cause)


def test_files_in_the_wrong_place_are_named_for_what_they_are(run):
    shutil.copy("m.json", "text.so")
    shutil.copy(compilers.host_job("", shared=True).run(), "other.so")
    for arguments, cause in (
        (["explain", "m.so"], "only `byoc run` takes one"),
        (["run", "both.npz"], "arrays and no graph"),
        (["run", "text.so"], "no shared library"),
        (["run", "other.so"], "not built by byoc"),
        (["run", "m.so", "--input", "x=both.npz"], "not an archive"),
        (["run", "m.so", "--input", "x=."], "this is a folder"),
    ):
        assert_refused(run, arguments, cause)


@pytest.mark.usefixtures("heavy_only")
@pytest.mark.skipif(local_gpu() is not None, reason="about machines without a GPU")
def test_a_library_for_a_gpu_says_so(run):
    byoc.compile(module(op.exp, (4,)), "sm_80").export_library("gpu.so")
    assert_refused(run, ["run", "gpu.so"], "built for a GPU")


@pytest.mark.parametrize(
    "array", [X.astype(">f4"), np.asfortranarray(X), np.asfortranarray(X.astype(">f4"))]
)
def test_an_input_in_any_byte_order_and_layout(run, array):
    np.save("other.npy", array)
    np.testing.assert_array_equal(result_of(run, "m.so", "other.npy"), X @ W)


def test_bfloat16_in_fortran_order(run):
    np.save("x.npy", np.asfortranarray(X.astype(ml_dtypes.bfloat16)))
    np.save("w.npy", W.astype(ml_dtypes.bfloat16))
    assert run("build", "m.json", *CPU, "--dtype", "bf16", "-o", "m16.so")[0] == 0
    np.testing.assert_array_equal(result_of(run, "m16.so").view(ml_dtypes.bfloat16), X @ W)


@pytest.mark.parametrize("name", ["M.SO", "m.so.1", "m"])
def test_a_library_by_any_name(run, name):
    os.rename("m.so", name)
    np.testing.assert_array_equal(result_of(run, name), X @ W)


@pytest.mark.parametrize("name", ["m.so", "m.json", "m.py"])
def test_links_into_a_folder_of_blobs(run, name):
    """As Hugging Face's cache keeps files."""
    for folder in ("blobs", "snapshots/main"):
        Path(folder).mkdir(parents=True)
    for number, moved in enumerate((name, "x.npy")):
        os.rename(moved, f"blobs/{number}")
        os.symlink(f"../../blobs/{number}", f"snapshots/main/{moved}")
    found = result_of(run, f"snapshots/main/{name}", "snapshots/main/x.npy")
    np.testing.assert_array_equal(found, X @ W)


@pytest.mark.parametrize(
    ("command", "option", "first", "second"),
    [
        ("explain", "--html", "a.html", "b.html"),
        ("codegen", "--output", "a", "b"),
        ("run", "--records", "a", "b"),
        ("run", "--function", "main", "other"),
        ("run", "--seed", "0", "1"),
        ("run", "--tune-seconds", "1", "2"),
        ("run", "--input", "x=x.npy", "x=w.npy"),
        ("bench", "--size", "n=1", "n=2"),
        ("explain", "--shape", "x=3,8", "w=8,8 x=4,8"),
        ("explain", "--dtype", "fp16", "bf16"),
        ("explain", "--dtype", "x=int32", "x=int64"),
    ],
)
def test_no_repeated_option_drops_a_value(run, capsys, command, option, first, second):
    with pytest.raises(SystemExit, match="2"):
        run(command, "m.json", option, first, option, second)
    assert f"{option}: given twice" in capsys.readouterr().err


def test_the_same_value_may_be_given_twice(run):
    assert run("explain", "m.json", *AMPERE, *AMPERE, "--dtype=fp16", "--dtype=half")[0] == 0


def test_an_index_out_of_range_is_one_line(run):
    mod = module(lambda x, at: op.take(x, at, axis=0), (5,), (1, "int64"))
    Path("take.json").write_text(tvm.ir.save_json(mod))
    np.save("at.npy", [7])
    status, out, err = run("run", "take.json", *CPU, "--input", "at=at.npy")
    assert (status, out, err.count("\n")) == (1, "", 2)
    assert "out of range" in err
