"""Every file of the folder."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import ByocError
from ..families import generate
from ..family import Settings
from ..source import MARK, together
from ..toolchain import compilers
from . import interface, recipes
from .interface import Entry

_INCLUDE = re.compile(r'^\s*#\s*include\s*[<"]([^>"]+)', re.MULTILINE)


def prefix_from(name: str) -> str:
    """A C identifier, for a name that may be anything."""
    words = "_".join(re.findall(r"[A-Za-z0-9]+", name))[:64]
    return words if words[:1].isalpha() else f"model_{words}".rstrip("_")


def check_prefix(prefix: str) -> None:
    if not re.fullmatch(r"[A-Za-z]\w{0,99}", prefix, re.ASCII):
        raise ByocError(
            f"the name {prefix!r} starts those of C functions, so it must be a letter and then up "
            "to 99 letters, digits and underscores"
        )


def _cutlass_headers(sources: Iterable[str]) -> dict[str, str]:
    """Those that the sources include, directly or not, on any architecture."""
    root, headers = compilers.cutlass_include_dir(), dict[str, str]()
    pending = [("", source) for source in sources]
    while pending:
        folder, text = pending.pop()
        for name in _INCLUDE.findall(text):
            for path in map(posixpath.normpath, (posixpath.join(folder, name), name)):
                is_new = path.startswith(("cute/", "cutlass/")) and path not in headers
                if is_new and (root / path).is_file():
                    headers[path] = (root / path).read_text("utf-8")
                    pending.append((posixpath.dirname(path), headers[path]))
    return {f"{recipes.CUTLASS_FOLDER}/{path}": text for path, text in sorted(headers.items())}


def files(prefix: str, entries: Sequence[Entry], each: Sequence[Settings]) -> dict[str, str]:
    """By their paths in the folder. `each` has the settings of each architecture."""
    check_prefix(prefix)
    specs = {entry.symbol: entry.spec for entry in entries}
    source = together([generate(specs, settings) for settings in each])
    kernels = {arch: sorted(paths) for arch, paths in source.kernels_by_arch().items()}
    for path in (path for paths in kernels.values() for path in paths):
        if not re.fullmatch(r"(\w+/)?\w+", path, re.ASCII):
            raise ByocError(f"the kernel name {path!r} is not a C identifier")
    header, host = f"{prefix}_kernels.h", f"{prefix}_kernels.cc"
    texts = source.files()
    texts[header] = interface.header(prefix, ",".join(kernels), entries)
    texts |= _cutlass_headers(texts.values())
    included = sorted(path for path in texts if not path.endswith(".cu"))
    return texts | {
        host: interface.implementation(prefix, header, entries),
        recipes.SCRIPT: recipes.script(),
        "Makefile": recipes.makefile(f"lib{prefix}_kernels.so", host, kernels, included),
    }


def check_replaceable(path: Path, text: str) -> None:
    """A file that says it is generated, as the Makefile does, replaces only its like."""
    if MARK in text.partition("\n")[0] and path.is_file():
        with path.open("rb") as file:
            if MARK.encode() not in file.readline(200):
                raise ByocError(f"{path} is not from tvm-byoc, and stays; choose another folder")
