"""What a build depends on in this installation and this machine."""

import functools
import importlib.metadata
import os
import platform
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..codegen.toolchain import cache, compilers
from ..compiler import registration
from .store import Uncacheable

PACKAGE = Path(__file__).parents[1]
_SOURCES = (".py", ".h", ".cuh", ".cc", ".cu")
_DISTRIBUTIONS = (
    "apache-tvm", "apache-tvm-ffi", "ml_dtypes", "numpy", "onnx", "scipy", "sympy", "torch"
)  # fmt: skip


def _source_files() -> Iterator[str]:
    for parent, folders, names in os.walk(PACKAGE, followlinks=True):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        yield from (os.path.join(parent, n) for n in sorted(names) if n.endswith(_SOURCES))


@functools.cache
def _digest_of(files: tuple[str, ...]) -> str:
    names = (file.removeprefix(str(PACKAGE)) for file in files)
    return cache.digest(*names, *(Path(file).read_bytes() for file in files))


def _source() -> str:
    """An editable install changes without a new version, and even while it runs."""
    digest = _digest_of(files := tuple(_source_files()))
    for file in files:
        if registration.IMPORTED_AT <= os.stat(file).st_ctime <= time.time():
            raise Uncacheable(f"{file} has changed since the package was imported")
    return digest


@functools.cache
def _version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def has_plugins() -> bool:
    return bool(importlib.metadata.entry_points(group="byoc.plugins"))


def described(for_gpu: bool) -> list[Any]:
    host = [sys.version, platform.machine(), platform.libc_ver()]
    tools = [compilers.identity(), compilers.cxx_version(compilers.find_cxx())] if for_gpu else []
    return [_source(), *map(_version, _DISTRIBUTIONS), host, tools]
