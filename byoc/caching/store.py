"""The folder of whole builds: records by key, and the files that they name by content.

Every file is published by a rename and checked when it is read, so no process needs a lock.
"""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..codegen.errors import ByocError
from ..codegen.toolchain import cache

FORMAT_VERSION = 1


class Uncacheable(Exception):
    """Says why a build cannot be stored, or a stored one not be used."""


def is_on() -> bool:
    if (choice := os.environ.get("BYOC_BUILD_CACHE") or "1") not in ("0", "1"):
        raise ByocError(f"BYOC_BUILD_CACHE must be 0 or 1, not {choice!r}")
    return choice == "1" and cache.most_bytes() > 0


def folder() -> Path:
    return cache.root() / f"builds-v{FORMAT_VERSION}"


def check_size(size: int) -> None:
    if size > cache.most_bytes() // 2:
        raise Uncacheable("it would take more than half of the cache")


def _publish(name: str, content: bytes | Path) -> None:
    check_size(size := len(content) if isinstance(content, bytes) else content.stat().st_size)
    folder().mkdir(parents=True, exist_ok=True)
    with cache.atomic_write(folder() / name) as partial:
        if isinstance(content, bytes):
            partial.write_bytes(content)
        else:
            shutil.copyfile(content, partial)
    cache.keep_within_limit(folder(), size)


def read_record(key: str) -> list[Any]:
    """Empty if it is absent or damaged."""
    file = folder() / f"{key}.json"
    with suppress(OSError):
        checksum, _, text = file.read_bytes().partition(b"\n")
        if checksum == cache.digest(key, text).encode():
            cache.mark_as_used(file)
            return json.loads(text)
    return []


def write_record(key: str, record: list[Any]) -> None:
    text = json.dumps(record, separators=(",", ":"))
    _publish(f"{key}.json", f"{cache.digest(key, text)}\n{text}".encode())


def name_of(content: bytes | Path) -> str:
    if isinstance(content, bytes):
        return hashlib.sha256(content).hexdigest()
    with content.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def put(content: bytes | Path) -> str:
    """Gives the name by which `get` and `copy` find it."""
    _publish(name := name_of(content), content)
    return name


def _confirm(name: str, found: str) -> None:
    if found != name:
        raise Uncacheable(f"the file {folder() / name} is damaged")
    cache.mark_as_used(folder() / name)


def get(name: str) -> bytes:
    content = (folder() / name).read_bytes()
    _confirm(name, name_of(content))
    return content


def copy(name: str, destination: Path) -> None:
    """The copy is what is checked, since the original may change at any time."""
    shutil.copyfile(folder() / name, destination)
    _confirm(name, name_of(destination))


def _folders() -> list[Path]:
    """Of every format."""
    return [path for path in cache.root().glob("builds-v*") if path.name[8:].isdigit()]


def usage() -> tuple[int, int]:
    """The number of records, and the size of all files in bytes."""
    count = size = 0
    for file in (file for each in _folders() for file in each.glob("[!.]*")):
        with suppress(FileNotFoundError):
            size += file.stat().st_size
            count += file.suffix == ".json"
    return count, size


def clear() -> None:
    for each in _folders():
        # Another process may be adding or dropping files.
        shutil.rmtree(each, ignore_errors=True)
        if each.exists() and not os.access(each, os.W_OK):
            raise ByocError(f"cannot clear {each}: it is read-only")
