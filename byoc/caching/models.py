"""The library of a model in a file, for the commands that build one.

It is found by the file's content, as its weights are part of the library. A file that runs code as
it is read is read all the same, and then found by the module that it gives.
"""

import functools
import mmap
import shutil
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ..codegen import gpu
from ..codegen.toolchain import cache
from . import installation, libraries, store
from .context import Context, context, registry_in_use
from .slots import Slot
from .store import Uncacheable

# Any other argument of a command is part of the key.
_NOT_OF_THE_BUILD = {
    "arch", "check", "command", "function", "given", "input", "model", "module", "output", "plugin",
    "records", "seed", "size", "weights",
}  # fmt: skip


def _locations(message: Any) -> Iterator[str]:
    """Of the external data of each tensor, wherever in an ONNX model it is."""
    if message.DESCRIPTOR.name == "TensorProto":
        yield from (entry.value for entry in message.external_data if entry.key == "location")
        return
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from _locations(part)


def _data_files(model: Path) -> list[Path]:
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        if model.suffix.lower() != ".onnx" or content.find(b"location") < 0:
            return []
    import onnx

    from ..frontends.onnx.external import data_file

    graph = onnx.load(model, "protobuf", load_external_data=False)
    return [data_file(model, location) for location in sorted(set(_locations(graph)))]


def _state(file: Path) -> Any:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _check_back_ends(mod: Any) -> None:
    from ..compiler.backend import BACKENDS

    names = {str(f.attrs["Codegen"]) for f in mod.functions.values() if "Codegen" in f.attrs}
    if names.difference(BACKENDS) or "external_mods" in mod.attrs:
        raise Uncacheable("another back end builds a part of it")


class _Stored:
    """It is saved as an executable is."""

    def __init__(self, data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="byoc-")
        libraries.copy(data, Path(self._folder.name, "library.so"))

    def export_library(self, path: str) -> None:
        shutil.copyfile(Path(self._folder.name, "library.so"), path)
        # As the linker leaves it: whoever may read it may run it.
        mode = Path(path).stat().st_mode
        Path(path).chmod(mode | (mode & 0o444) >> 2)
        self._folder.cleanup()


class _Storing:
    def __init__(self, executable: Any, store_file: Callable[[Path], None]) -> None:
        self._executable, self._store_file = executable, store_file

    def export_library(self, path: str) -> None:
        libraries.export(self._executable, path)
        self._store_file(Path(path))


class ModelBuild:
    """`load` gives the module, `build` its executable for `arch`, and `reading` notes inputs."""

    def __init__(
        self,
        args: Namespace,
        arch: str | None,
        load: Callable[[], Any],
        build: Callable[[Any], Any],
        reading: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self._args, self._arch, self._load, self._build = args, arch, functools.cache(load), build
        self._for_gpu = str(arch).lower() not in ("cpu", "llvm")
        self._states: dict[Path, Any] = {}
        self._warnings: list[str] = []
        self._model = Path(args.model)
        suffix = self._model.suffix.lower()
        # A plugin may define what the operators of a PyTorch program are made of.
        runs_code = suffix == ".pt2" and (args.trust or args.plugin or installation.has_plugins())
        # Without its weights, the module stays the same when their values change.
        by_module = suffix == ".py" or runs_code or vars(args).get("weights") is not None
        mod = self._load() if by_module else None
        with reading():
            self._slot = Slot("a model's file", lambda: self._subject(mod), self._context)

    def _context(self) -> Context:
        names = ("records", "tune", "tune_seconds")
        options = {name: getattr(self._args, name) for name in names}
        return context(options, registry_in_use(), self._for_gpu)

    def _contents(self, files: list[Path]) -> list[str]:
        self._states |= {file: _state(file) for file in files}
        store.check_size(sum(file.stat().st_size for file in files))
        return list(map(store.name_of, files))

    def _subject(self, mod: Any) -> Any:
        if not self._model.is_file():
            raise Uncacheable("it is no file")
        suffix = self._model.suffix.lower()
        if mod is None:
            model = [*self._contents([self._model]), *self._contents(_data_files(self._model))]
        else:
            from tvm.ir import save_json

            _check_back_ends(mod)
            # Beside defining the module, a script may change how TVM builds it.
            model = [
                cache.digest(save_json(mod)),
                *self._contents([self._model] * (suffix == ".py")),
            ]
        plugins = self._contents([file for file in map(Path, self._args.plugin) if file.is_file()])
        # An option that is not given counts like one that the command lacks.
        options = {name: value for name, value in vars(self._args).items() if value is not None}
        given = {n: repr(v) for n, v in options.items() if n not in _NOT_OF_THE_BUILD}
        card = gpu.local_gpu() if self._for_gpu else None
        return suffix, model, plugins, sorted(given.items()), self._arch, card and card.arch

    def _built(self) -> Any:
        mod = self._load()
        with libraries.warnings_logged() as self._warnings:
            return self._build(mod)

    def _store(self, library: Callable[[], Path]) -> None:
        def data() -> dict[str, Any]:
            if any(_state(file) != state for file, state in self._states.items()):
                raise Uncacheable("one of its files has changed meanwhile")
            _check_back_ends(self._load())
            return libraries.stored(library(), self._warnings)

        self._slot.write(data)

    def to_export(self) -> Any:
        """Something with an executable's `export_library`."""
        stored = self._slot.read(_Stored)
        return stored or _Storing(self._built(), lambda file: self._store(lambda: file))

    def to_run(self) -> Any:
        """What a virtual machine takes."""
        import tvm  # noqa: F401  (whose runtime reads the library)

        def loaded(data: dict[str, Any]) -> Any:
            if self._for_gpu:
                gpu.tvm_device()
            return libraries.loaded(data)

        if (library := self._slot.read(loaded)) is not None:
            return library
        executable = self._built()
        if self._slot.lasting:
            with libraries.linked(executable) as linked:
                self._store(linked)
        return executable
