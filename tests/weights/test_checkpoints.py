import json

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import save_file

from byoc import ByocError
from byoc.weights import stored
from byoc.weights.checkpoints import read_checkpoint, write_safetensors

TENSORS = {
    "flags": np.array([True, False, True]),
    "a.b": np.arange(15).astype(ml_dtypes.bfloat16).reshape(3, 5),
    "codes": np.arange(5).astype(ml_dtypes.float8_e4m3fn),
    "one": np.array(7),
    "none": np.zeros((0, 3), "float32"),
}


def assert_holds_all(path):
    found = {name: tensor.array() for name, tensor in read_checkpoint(path).items()}
    assert {k: (v.dtype, v.tolist()) for k, v in found.items()} == {
        k: (v.dtype, v.tolist()) for k, v in TENSORS.items()
    }


@pytest.fixture
def snapshot(tmp_path):
    """As in Hugging Face's cache, where each file is a link to one that has no suffix."""
    blobs, folder = tmp_path / "blobs", tmp_path / "snapshots/1234"
    blobs.mkdir(), folder.mkdir(parents=True)
    places = {name: f"model-{at % 2}.safetensors" for at, name in enumerate(TENSORS)}
    for at, shard in enumerate(sorted(set(places.values()))):
        save_file({k: v for k, v in TENSORS.items() if places[k] == shard}, blobs / str(at))
        (folder / shard).symlink_to(f"../../blobs/{at}")
    (blobs / "i").write_text(json.dumps({"weight_map": places}), "utf-8-sig")
    (folder / "model.safetensors.index.json").symlink_to("../../blobs/i")
    (folder / "config.json").write_text("{}")
    (folder / "._model-0.safetensors").write_text("left by macOS")
    return folder


def test_what_the_package_writes_is_read_and_written_alike(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "PIECE_BYTES", 8)
    save_file(TENSORS, tmp_path / "theirs.safetensors")
    assert_holds_all(tmp_path)
    write_safetensors(tmp_path / "ours", read_checkpoint(tmp_path))
    ours, theirs = (dict(deserialize(file.read_bytes())) for file in sorted(tmp_path.iterdir()))
    assert ours == theirs and len(ours) == len(TENSORS)


def test_shards_by_their_index_or_folder(snapshot):
    assert_holds_all(snapshot)
    assert_holds_all(snapshot / "model.safetensors.index.json")


def test_a_folder_with_two_checkpoints_or_none(snapshot):
    save_file(TENSORS, snapshot / "old.safetensors")
    with pytest.raises(ByocError, match=r"index\.json, old\.safetensors; name the one"):
        read_checkpoint(snapshot)
    with pytest.raises(ByocError, match=r"holds no \.safetensors file"):
        read_checkpoint(snapshot.parent)


@pytest.mark.parametrize(
    ("index", "cause"),
    [
        ('{"weight_map": {"one": "gone.safetensors"}}', "gone.safetensors: No such file"),
        ('{"weight_map": {"two": "model-0.safetensors"}}', "puts two in model-0.safetensors"),
        ('{"weight_map": {"one": "../../blobs/1"}}', "outside the index's folder"),
        ('{"weight_map": {"one": 1}}', "has no weight_map"),
        ('{"weight_map": {"one', "cut short"),
    ],
)
def test_a_bad_index(snapshot, index, cause):
    (snapshot / "model.safetensors.index.json").write_text(index)
    with pytest.raises(ByocError, match=cause):
        read_checkpoint(snapshot / "model.safetensors.index.json")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-1], "cut short or damaged"),
        (lambda data: data[:20], "cut short or damaged"),
        (lambda _: b"", "empty"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (lambda _: b"\x80\x02}q", "pickle.*must be safetensors"),
        (lambda _: b"some text", "no safetensors file"),
    ],
)
def test_a_file_of_another_kind(tmp_path, change, cause):
    save_file(TENSORS, file := tmp_path / "w.safetensors")
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(ByocError, match=f"w.safetensors: .*{cause}"):
        read_checkpoint(file)
