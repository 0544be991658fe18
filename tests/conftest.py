import os

import pytest
from hypothesis import settings

from byoc.caching import store
from byoc.codegen.gpu import local_gpu
from byoc.codegen.toolchain import cache
from byoc.commands.cli import main
from byoc.patterns import remove_patterns, scope

pytest_plugins = ["tests.support.sweeps"]

# A stored build would hide what a test patches or counts. The processes of tests inherit this.
os.environ["BYOC_BUILD_CACHE"] = "0"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--from-cache",
        action="store_true",
        help="have the PyTorch front end's tests run each build as the cache gives it back",
    )


def pytest_collection_modifyitems(items):
    if local_gpu() is None:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="no GPU"))


@pytest.fixture(autouse=True)
def own_registry():
    with scope():
        yield


@pytest.fixture
def heavy_only(own_registry):
    """What matmuls, attention, convolutions and norms do not take stays with TVM, and so shows."""
    remove_patterns(
        [f"cutlass.{name}" for name in ("pointwise", "reduce", "top_k", "counting_sort")]
    )


@pytest.fixture
def build_cache(tmp_path, monkeypatch):
    """The folder of an empty cache of builds, beside the compiled files that all tests share."""
    shared, root = cache._objects(), tmp_path / "a cache, with é"
    shared.mkdir(parents=True, exist_ok=True)
    root.mkdir()
    (root / shared.name).symlink_to(shared)
    monkeypatch.setenv("BYOC_CACHE_DIR", str(root))
    monkeypatch.setenv("BYOC_BUILD_CACHE", "1")
    return store.folder()


@pytest.fixture
def run(capsys):
    """Runs the command line, and gives its status, stdout and stderr."""

    def command(*arguments):
        return main(list(map(str, arguments))), *capsys.readouterr()

    return command
