"""Tells what a file really is, and refuses one that is past the limits before TVM reads it."""

import re
import stat
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ...codegen.errors import ByocError

MOST_BYTES = {".py": 8 << 30, ".json": 8 << 30, ".onnx": 2 << 30}
MOST_NESTING = 500
MOST_AXES = 32


class Kind(NamedTuple):
    """`as_model` says why this is no model, and what to do."""

    name: str
    as_model: str = ""


_WEIGHTS_ONLY = ", which holds weights and no graph; save the model with torch.export.save"
LIBRARY = Kind("a built library", "; only `byoc run` takes one")
ARRAY = Kind("a NumPy .npy file", ", which holds an array and no graph")
ARRAYS = Kind("a NumPy .npz archive", ", which holds arrays and no graph")
SAFETENSORS = Kind("a safetensors file", _WEIGHTS_ONLY)
_BY_FIRST_BYTES = {
    # It starts with a length, whose first bytes may be those of any other kind.
    rb"(?s).{4}\0{4}\{\s*[\"}]": SAFETENSORS,
    rb"\x7fELF": LIBRARY,
    rb"\x93NUMPY": ARRAY,
    rb"version https://git-lfs": Kind("a Git LFS pointer; run `git lfs pull`"),
    rb"(?i)\s*<(!doctype )?html": Kind("a web page; download the raw file"),
    rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd": Kind("compressed; unpack it first"),
    rb"\x80[\x02-\x05]": Kind("a pickle, such as a PyTorch state dict", _WEIGHTS_ONLY),
    rb"GGUF": Kind("a GGUF file", ", which holds weights and no graph"),
}


@contextmanager
def naming(file: Path) -> Iterator[None]:
    """Puts the file's name before what goes wrong with it."""
    try:
        yield
    except OSError as error:
        raise ByocError(f"{file}: {error.strerror or error}") from error
    except ByocError as error:
        raise ByocError(f"{file}: {error}") from error.__cause__


def _archive_kind(file: Path) -> Kind | None:
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        members = []
    # Where the end is missing, zipfile may find that of an archive inside this one.
    if not any(member.header_offset == 0 for member in members):
        raise ByocError("the archive is cut short or damaged")
    names = {member.filename.partition("/")[2] for member in members}
    if "constants.pkl" in names:
        return Kind("TorchScript", "; save the model with torch.export.save")
    if "data.pkl" in names:
        return Kind("a PyTorch state dict or checkpoint", _WEIGHTS_ONLY)
    return ARRAYS if all(member.filename.endswith(".npy") for member in members) else None


def identify(file: Path) -> Kind | None:
    """None for a model, and for what is not known. Raises if nothing can be read from it."""
    if not stat.S_ISREG(file.stat().st_mode):
        raise ByocError("this is a folder" if file.is_dir() else "this is no ordinary file")
    with file.open("rb") as opened:
        start = opened.read(256)
    if not start:
        raise ByocError("the file is empty")
    if start.startswith(b"PK\x03\x04"):
        return _archive_kind(file)
    if any(magic.startswith(start) for magic in (b"PK\x03\x04", b"\x7fELF", b"\x93NUMPY")):
        raise ByocError("the file is cut short")
    return next((kind for head, kind in _BY_FIRST_BYTES.items() if re.match(head, start)), None)


def check_file(file: Path, suffixes: list[str]) -> None:
    if kind := identify(file):
        raise ByocError(f"this is {kind.name}{kind.as_model}")
    status, suffix = file.stat(), file.suffix.lower()
    if suffix not in suffixes:
        raise ByocError(f"unknown kind of model; the suffixes are {', '.join(suffixes)}")
    if status.st_size > MOST_BYTES.get(suffix, status.st_size):
        raise ByocError(f"a {suffix} file may have at most {MOST_BYTES[suffix] >> 30} GiB")


def check_nesting(nodes: list[Any]) -> None:
    """TVM follows the references between its JSON's nodes by recursion, with no limit."""
    depths: list[int] = []
    for number, node in enumerate(nodes):
        data = node.get("data") if isinstance(node, dict) else None
        if isinstance(data, dict):
            # Fields hold plain numbers too. Taking those for references errs on the safe side.
            linked = ("a", "b", "args", "bindings", "blocks", "body", "fields", "op", "ty", "value")
            data = [v for k, v in data.items() if type(v) is int and (v < number or k in linked)]
        elif not (isinstance(data, list) and node.get("type") in ("ffi.Array", "ffi.Map")):
            data = []
        if not all(type(other) is int and 0 <= other < number for other in data if other != -1):
            raise ByocError(f"its node {number} is damaged")
        depths.append(1 + max((depths[other] for other in data if other >= 0), default=0))
        if depths[-1] > MOST_NESTING:
            raise ByocError(f"it is nested more than {MOST_NESTING} deep")


def check_rank(name: str, rank: int) -> None:
    if rank > MOST_AXES:
        raise ByocError(f"{name} has {rank} axes, and the limit is {MOST_AXES}")
