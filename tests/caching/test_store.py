"""The folder of builds: its format, its limit, and what damage or a lack of room does."""

import errno
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from byoc.caching import store
from byoc.caching.context import Context
from byoc.caching.slots import Slot
from byoc.codegen.errors import ByocError
from byoc.codegen.toolchain import cache

SAMPLE_NAME = "2cf24dba5fb0a30e26e83b2ac5b9e29e1b161e5c1fa7425e73043362938b9824"


@pytest.fixture(autouse=True)
def empty(tmp_path, monkeypatch):
    monkeypatch.setenv("BYOC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("BYOC_BUILD_CACHE", "1")


def slot(subject="model"):
    return Slot("a test", lambda: subject, lambda: Context("lasting", None))


def write(subject, content):
    return slot(subject).write(lambda: store.put(content))


def read(subject):
    return slot(subject).read(store.get)


def test_a_stored_sample_of_format_1_opens(tmp_path):
    (folder := tmp_path / "cache/builds-v1").mkdir(parents=True)
    (folder / SAMPLE_NAME).write_bytes(b"hello")
    (folder / "key.json").write_text(f'18b61c5c7438538baf4f360fef7556c4\n["{SAMPLE_NAME}"]')
    assert list(map(store.get, store.read_record("key"))) == [b"hello"]


def test_another_format_is_not_read_but_is_cleared(monkeypatch):
    write("model", b"old")
    monkeypatch.setattr(store, "FORMAT_VERSION", 2)
    assert read("model") is None and store.usage()[0] == 1
    store.clear()
    assert store.usage() == (0, 0)


DAMAGES = {
    "cut": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "empty": lambda file: file.write_bytes(b""),
    "changed": lambda file: file.write_bytes(file.read_bytes()[:-3] + b'0"]'),
    "gone": lambda file: file.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", ["*.json", SAMPLE_NAME])
def test_damage_is_a_miss_and_is_mended(pattern, damage):
    write("model", b"hello")
    DAMAGES[damage](*store.folder().glob(pattern))
    assert read("model") is None
    write("model", b"hello")
    assert read("model") == b"hello"


def test_a_record_under_another_name_is_a_miss():
    store.write_record("one", [1])
    (store.folder() / "one.json").rename(store.folder() / "two.json")
    assert store.read_record("two") == []


def test_a_cache_that_cannot_be_written_only_costs_time(tmp_path):
    (tmp_path / "cache").write_text("a file is in its way")
    assert write("model", b"content") is None and read("model") is None
    made = []
    for _ in range(2):
        entry = cache.fetch("key", ".bin", lambda path: made.append(path.write_text("whole")))
    assert (entry.read_text(), len(made)) == ("whole", 1)


def test_a_full_disk_leaves_nothing_behind(monkeypatch):
    def no_room(path, content):
        path.write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(type(store.folder()), "write_bytes", no_room)
    assert write("model", b"content") is None
    assert list(store.folder().iterdir()) == []


def test_what_was_used_longest_ago_makes_room(monkeypatch):
    monkeypatch.setenv("BYOC_CACHE_GIB", f"{50_000 / 2**30:.12f}")
    for number in range(20):
        write(number, bytes([number]) * 10_000)
        for file in store.folder().iterdir():
            os.utime(file, (0, file.stat().st_mtime - 1))
        assert read(0) and store.usage()[1] <= 50_000
    assert [number for number in range(20) if read(number)] == [0, 17, 18, 19]
    assert write("large", bytes(30_000)) is None and read(0)


def test_compiled_files_make_room_unless_a_build_may_hold_them(monkeypatch):
    monkeypatch.setenv("BYOC_CACHE_GIB", f"{25_000 / 2**30:.12f}")

    def fetch(key):
        return cache.fetch(key, ".bin", lambda path: path.write_bytes(bytes(10_000)))

    entries = list(map(fetch, "abcd"))
    assert cache.usage() == (4, 40_000)
    for file in entries[0].parent.iterdir():
        os.utime(file, (0, time.time() - 7200))
    fetch("a"), fetch("e")
    assert {file.name[0] for file in entries[0].parent.iterdir()} == {"a", "e"}


def test_writers_readers_and_clearing_may_meet():
    def work(number):
        if number % 10 == 9:
            store.clear()
        write(number % 3, bytes([number % 3]) * 50_000)
        return read(number % 3) in (None, bytes([number % 3]) * 50_000)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(90)))
    write(0, b"last")
    assert read(0) == b"last"


def test_nothing_is_stored_if_the_conditions_changed_during_the_build():
    contexts = iter([Context("before", None), Context("after", None)])
    assert Slot("a test", list, lambda: next(contexts)).write(lambda: 1) is None
    assert store.usage() == (0, 0)


@pytest.mark.parametrize("variable", ["BYOC_BUILD_CACHE", "BYOC_CACHE_GIB"])
def test_zero_turns_it_off_and_nonsense_is_named(variable, monkeypatch):
    monkeypatch.setenv(variable, "0")
    assert write("model", b"content") is None
    monkeypatch.setenv(variable, "lots")
    with pytest.raises(ByocError, match=f"{variable} must be .* not 'lots'"):
        slot()
