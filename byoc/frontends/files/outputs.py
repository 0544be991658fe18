"""Writes a file whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ...codegen.errors import ByocError
from ...codegen.toolchain import cache


def is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def check_place(path: Path) -> None:
    """A rename would put a file in the place of a device or a pipe."""
    if path.exists() and not path.is_file():
        raise ByocError(
            f"{path} is {'a folder' if path.is_dir() else 'a device or pipe'}, not a file"
        )
    if blocking := next((p for p in path.parents if p.exists() and not p.is_dir()), None):
        raise ByocError(f"{blocking} is not a folder")


@contextmanager
def output_file(path: Path) -> Iterator[Path]:
    """A scratch path that becomes `path`, or the file that it links to, once it is whole."""
    try:
        destination = path.resolve()
        destination.parent.mkdir(parents=True, exist_ok=True)
        with cache.atomic_write(destination) as partial:
            yield partial
    # TVM reports a failed link as a RuntimeError.
    except (OSError, RuntimeError) as error:
        why = getattr(error, "strerror", None) or str(error).strip()
        raise ByocError(f"cannot write {path}: {why}") from error
