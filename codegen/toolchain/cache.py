"""A content-addressed file cache that any number of processes can share."""

import functools
import hashlib
import os
import re
import shutil
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import ByocError

FORMAT_VERSION = 1
_PARTIAL = ".byoc-partial-"
# A build holds the paths of its compiled files until it links them.
_LONGEST_BUILD_SECONDS = 3600
_room: dict[tuple[Path, int], int] = {}
# For a cache that is full or read-only, a folder that lasts as long as this process.
_stand_ins: dict[Path, "tempfile.TemporaryDirectory[str]"] = {}
_stand_ins_lock = threading.Lock()


def root() -> Path:
    """`$BYOC_CACHE_DIR`, or `tvm-byoc` in the user's cache folder."""
    if chosen := os.environ.get("BYOC_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tvm-byoc"


def _objects() -> Path:
    return root() / f"objects-v{FORMAT_VERSION}"


def digest(*parts: str | bytes) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        hasher.update(len(data).to_bytes(8, "little") + data)
    return hasher.hexdigest()[:32]


@functools.cache
def _sweep_once(folder: Path) -> None:
    """A killed process leaves its scratch behind; none that lives takes an hour for one file."""
    for leftover in folder.glob(f"{_PARTIAL}*"):
        with suppress(OSError):
            if leftover.stat().st_mtime < time.time() - 3600:
                shutil.rmtree(leftover)


@contextmanager
def atomic_write(destination: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces `destination` if the block ends without an error."""
    _sweep_once(destination.absolute().parent)
    with tempfile.TemporaryDirectory(prefix=_PARTIAL, dir=destination.parent) as scratch:
        partial = Path(scratch) / destination.name
        yield partial
        partial.replace(destination)


def most_bytes() -> int:
    """For the compiled files, and as many again for whole builds."""
    text = os.environ.get("BYOC_CACHE_GIB") or "4"
    if not re.fullmatch(r"\d{1,9}(\.\d*)?|\.\d+", text, re.ASCII):
        raise ByocError(f"BYOC_CACHE_GIB must be a number of GiB, such as 4 or 0.5, not {text!r}")
    return int(float(text) * 2**30)


def mark_as_used(file: Path) -> None:
    with suppress(OSError):
        os.utime(file)


def keep_within_limit(folder: Path, added: int, spared_seconds: float = 0) -> None:
    """Once `added` bytes were written, drops the entries that were used longest ago.

    An entry is all files whose names agree up to the first dot. Each listing leaves room for a
    sixteenth of the limit, so that few writes need one.
    """
    limit = most_bytes()
    _room[folder, limit] = _room.get((folder, limit), 0) - added
    if _room[folder, limit] > 0:
        return
    entries: dict[str, dict[str, os.stat_result]] = defaultdict(dict)
    with suppress(OSError), os.scandir(folder) as files:
        for file in files:
            with suppress(OSError):
                if not file.name.startswith(_PARTIAL):
                    entries[file.name.partition(".")[0]][file.path] = file.stat()
    by_age = sorted(
        (max(s.st_mtime for s in found.values()), sum(s.st_size for s in found.values()), [*found])
        for found in entries.values()
        if found
    )
    excess = sum(size for _, size, _ in by_age) - limit + limit // 16
    for used, size, paths in by_age:
        if excess <= 0 or (spared_seconds and used > time.time() - spared_seconds):
            break
        excess -= size
        for path in paths:
            with suppress(OSError):
                os.unlink(path)
    _room[folder, limit] = limit // 16


def _checksum_file(entry: Path) -> Path:
    return entry.with_name(entry.name + ".sum")


def _intact(entry: Path) -> bool:
    try:
        return _checksum_file(entry).read_bytes() == digest(entry.read_bytes()).encode()
    except OSError:
        return False


def lookup(key: str, suffix: str) -> Path | None:
    """The entry, unless it is absent or damaged."""
    folders = [_objects()]
    if stand_in := _stand_ins.get(_objects()):
        folders.append(Path(stand_in.name))
    for entry in filter(_intact, (folder / (key + suffix) for folder in folders)):
        mark_as_used(entry)
        return entry
    return None


def _produced(entry: Path, produce: Callable[[Path], None]) -> Path:
    from filelock import FileLock

    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_name(entry.name + ".lock")):
        if not _intact(entry):
            with atomic_write(entry) as partial:
                produce(partial)
            with atomic_write(_checksum_file(entry)) as partial:
                partial.write_text(digest(entry.read_bytes()))
    keep_within_limit(entry.parent, entry.stat().st_size, _LONGEST_BUILD_SECONDS)
    return entry


def fetch(key: str, suffix: str, produce: Callable[[Path], None]) -> Path:
    """The entry for `key`. On a miss, `produce` writes it to the path that it is given."""
    if found := lookup(key, suffix):
        return found
    with suppress(OSError):
        return _produced(_objects() / (key + suffix), produce)
    try:
        with _stand_ins_lock:
            if _objects() not in _stand_ins:
                _stand_ins[_objects()] = tempfile.TemporaryDirectory(prefix="byoc-")
        return _produced(Path(_stand_ins[_objects()].name, key + suffix), produce)
    except OSError as error:
        raise ByocError(
            f"cannot write to the cache in {root()}, nor to a temporary folder: "
            f"{error.strerror or error}. Free some space, or set BYOC_CACHE_DIR to another folder."
        ) from error


def usage() -> tuple[int, int]:
    """The number of entries and their size in bytes."""
    entries = [checksum.with_suffix("") for checksum in _objects().glob("*.sum")]
    sizes = [entry.stat().st_size for entry in entries if entry.exists()]
    return len(sizes), sum(sizes)


def clear() -> None:
    """Delete the compiled files. Tuning records stay."""
    if _objects().exists():
        shutil.rmtree(_objects())
