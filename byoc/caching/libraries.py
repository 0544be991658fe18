"""Built modules as libraries in the cache, each with the warnings that its build gave."""

import logging
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from . import store

_logger = logging.getLogger("byoc")
_BLOB = """.section .rodata
.balign 8
.globl {0}
{0}:
.incbin "{1}"
.section .note.GNU-stack,"",@progbits
"""


@contextmanager
def warnings_logged() -> Iterator[list[str]]:
    """Those of this thread. They still reach their handlers."""
    messages, thread = list[str](), threading.get_ident()

    def note(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING and threading.get_ident() == thread:
            messages.append(record.getMessage())
        return True

    _logger.addFilter(note)
    try:
        yield messages
    finally:
        _logger.removeFilter(note)


def _packed(module: Any, _is_system: bool, prefix: str, folder: str) -> str:
    """The bytecode and the constants, for the assembler. Through LLVM, each GB takes 30 s."""
    import tvm_ffi

    blob, source = Path(folder, "imports.bin"), Path(folder, "imports.s")
    content = tvm_ffi.get_global_func("runtime.ModulePackImportsToTensor")(module)
    content.numpy().tofile(blob)
    symbol = prefix + tvm_ffi.get_global_func("runtime.ModuleImportsBlobName")()
    source.write_text(_BLOB.format(symbol, "".join(f"\\{byte:03o}" for byte in bytes(blob))))
    return str(source)


def export(executable: Any, path: str) -> None:
    executable.export_library(path, fpack_imports=_packed)


@contextmanager
def linked(executable: Any) -> Iterator[Callable[[], Path]]:
    """Makes it ready to run, as a virtual machine would. The function gives it as a library.

    Kernels for a GPU have to be linked to run at all, and that library is kept.
    """
    from tvm.support import cc

    with tempfile.TemporaryDirectory(prefix="byoc-") as folder:
        kept = Path(folder, "library.so")

        def link(output: str, *args: Any, **kwargs: Any) -> None:
            cc.create_shared(output, *args, **kwargs)
            with suppress(OSError):
                Path(shutil.copyfile(output, Path(folder, "partial"))).replace(kept)

        def library() -> Path:
            if not kept.exists():
                export(executable, str(kept))
            return kept

        executable.jit(fcompile=link, fpack_imports=_packed)
        yield library


def stored(library: Path, warnings: list[str]) -> dict[str, Any]:
    return {"library": store.put(library), "warnings": warnings}


def copy(data: dict[str, Any], destination: Path) -> None:
    store.copy(data["library"], destination)
    for message in data["warnings"]:
        _logger.warning("%s", message)


def loaded(data: dict[str, Any]) -> Any:
    """From a copy: two modules of one file would share its globals. It needs TVM's runtime."""
    import tvm_ffi

    with tempfile.TemporaryDirectory(prefix="byoc-") as folder:
        copy(data, library := Path(folder, "library.so"))
        return tvm_ffi.load_module(library)
