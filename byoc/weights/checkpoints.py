"""Reads and writes safetensors files, and reads checkpoints that are sharded over several."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from ..codegen.errors import ByocError
from ..frontends.files.kinds import SAFETENSORS, identify, naming
from .stored import Stored

_CODES = {
    "bool": "BOOL", "float16": "F16", "bfloat16": "BF16", "float32": "F32", "float64": "F64",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}  # fmt: skip
_DTYPES = {code: dtype for dtype, code in _CODES.items()}
_METADATA = "__metadata__"
# Transformers loads a file only if it has a `format`.
_OURS = {"format": "pt", "written_by": "tvm-byoc"}
_MOST_INDEX_BYTES = 100 << 20  # as of a safetensors header


def _header(file: Path) -> tuple[dict[str, Any], int]:
    """The header, and where the data starts.

    The package checks the file. It does not say where a tensor lies, and would read each whole.
    """
    if (kind := identify(file)) is not SAFETENSORS:
        raise ByocError(
            f"this is {kind.name}; weights must be safetensors"
            if kind
            else "this is no safetensors file"
        )
    with file.open("rb") as stream:
        try:
            with safe_open(file, "numpy", backend="pread"):
                pass
        except SafetensorError as error:
            raise ByocError(f"it is cut short or damaged: {error}") from error
        length = int.from_bytes(stream.read(8), "little")
        return json.loads(stream.read(length)), 8 + length


def _tensors_in(file: Path) -> dict[str, Stored]:
    with naming(file):
        header, start = _header(file)
    header.pop(_METADATA, None)
    return {
        name: Stored.in_file(
            _DTYPES.get(e["dtype"], e["dtype"]), e["shape"], file, start + e["data_offsets"][0]
        )
        for name, e in header.items()
    }


def _shards(index: Path) -> dict[str, Path]:
    """The file of each tensor. In Hugging Face's cache it lies beside the link to the index."""
    with naming(index):
        if kind := identify(index):
            raise ByocError(f"this is {kind.name}")
        if index.stat().st_size > _MOST_INDEX_BYTES:
            raise ByocError(f"an index may have at most {_MOST_INDEX_BYTES >> 20} MiB")
        try:
            content = json.loads(index.read_bytes())
        except (ValueError, RecursionError) as error:
            raise ByocError(f"not valid JSON, or cut short: {error}") from error
        places = content.get("weight_map") if isinstance(content, dict) else None
        if not isinstance(places, dict) or not all(isinstance(p, str) for p in places.values()):
            raise ByocError("this is no index of a checkpoint: it has no weight_map")
        for place in set(places.values()):
            if Path(place).is_absolute() or ".." in Path(place).parts or not place.isprintable():
                raise ByocError(f"its shard {place!r} lies outside the index's folder")
    return {name: index.parent / place for name, place in places.items()}


def _checkpoint_in(folder: Path) -> Path:
    with naming(folder):
        # A dot starts the names of what macOS leaves beside each file.
        files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    indexes = [path for path in files if path.name.lower().endswith(".json")]
    indexes = [path for path in indexes if ".safetensors.index." in path.name.lower()]
    shards = {shard for index in indexes for shard in _shards(index).values()}
    found = indexes + [p for p in files if p.suffix.lower() == ".safetensors" and p not in shards]
    if not found:
        raise ByocError(f"{folder} holds no .safetensors file and no index of such files")
    if len(found) > 1:
        names = ", ".join(path.name for path in found)
        raise ByocError(f"{folder} holds {names}; name the one file, or the index, to use")
    return found[0]


def read_checkpoint(path: str | os.PathLike[str]) -> dict[str, Stored]:
    """The tensors of a safetensors file, of an index's shards, or of the one such in a folder."""
    file = Path(path)
    file = _checkpoint_in(file) if file.is_dir() else file
    if file.suffix.lower() != ".json":
        return _tensors_in(file)
    places = _shards(file)
    shards = {shard: _tensors_in(shard) for shard in dict.fromkeys(places.values())}
    for name, shard in places.items():
        if name not in shards[shard]:
            raise ByocError(f"{file} puts {name} in {shard.name}, which does not hold it")
    return {name: shards[shard][name] for name, shard in places.items()}


def check_replaceable(file: Path) -> None:
    """Someone who takes the output for an input must not lose a checkpoint."""
    if not file.is_file() or not file.stat().st_size:
        return
    try:
        metadata = _header(file)[0].get(_METADATA)
    except ByocError:
        metadata = None
    if metadata != _OURS:
        raise ByocError(
            f"writing the model's weights would overwrite {file}, which byoc did not write; "
            "choose another name"
        )


def write_safetensors(file: Path, tensors: Mapping[str, Stored]) -> None:
    """A piece at a time: the package writes only tensors that are all in memory at once."""
    if _METADATA in tensors:
        raise ByocError(f"a safetensors file cannot hold a tensor named {_METADATA}")
    # The widest types come first, so that every tensor is aligned.
    order = sorted(tensors, key=lambda name: -np.dtype(tensors[name].dtype).itemsize)
    header: dict[str, Any] = {_METADATA: _OURS}
    end = 0
    for name in order:
        tensor = tensors[name]
        span = [end, end := end + tensor.bytes]
        header[name] = {"dtype": _CODES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        for name in order:
            for piece in tensors[name].pieces():
                stream.write(piece.data)
    _header(file)
