"""Registers the package's functions with TVM and PyTorch, without being the one to import them.

A plain call would import `tvm_ffi`, which imports PyTorch. That takes seconds, which `byoc --help`
should not pay. So if one of them is not there yet, its functions are registered once it is.
"""

import functools
import importlib
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

from ..codegen import errors
from ..frontends import dynamo_backend

CPU_ENTRY = "byoc.run_region"
# A file of the package that changed after this may not be the code that runs.
IMPORTED_AT = time.time()
_FUNCTIONS = {
    "relax.ext.cutlass": ("byoc.compiler.backend", "run_codegen"),
    "relax.ext.nccl": ("byoc.compiler.backend", "run_codegen"),
    "byoc.runtime.table": ("byoc.runtime.native", "function_table"),
    "byoc.sharding.expect_ranks": ("byoc.sharding.guard", "expect_ranks"),
}


def _deferred(module: str, function: str) -> Callable[..., Any]:
    return lambda *args: getattr(importlib.import_module(module), function)(*args)


def _run_on_cpu(*arguments: Any) -> None:
    from ..codegen.cpu import run_region

    run_region(*arguments, open_channel=_deferred("byoc.runtime", "named_channel"))


def _register(tvm_ffi: ModuleType) -> None:
    # Or else they would come out of a pass, such as RunCodegen, as RuntimeError.
    for error in (errors.ByocError, errors.ToolchainError, errors.Unsupported):
        tvm_ffi.register_error(f"byoc.{error.__name__}", error)
    tvm_ffi.register_error(KeyboardInterrupt)
    tvm_ffi.register_global_func(CPU_ENTRY, _run_on_cpu, override=True)
    for name, (module, function) in _FUNCTIONS.items():
        tvm_ffi.register_global_func(name, _deferred(module, function), override=True)


@functools.cache  # PyTorch refuses a name twice
def _register_backend(registry: ModuleType) -> None:
    from importlib.metadata import entry_points

    # An installed package has an entry point, which PyTorch may be loading at this very moment.
    if not entry_points(group="torch_dynamo_backends", name="byoc"):
        registry.register_backend(dynamo_backend, name="byoc")


@dataclass
class _ThenCalling:
    """A loader that has another do the work."""

    loader: Any
    then: Callable[[ModuleType], None]

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return self.loader.create_module(spec)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.then(module)


@dataclass(eq=False)
class _AfterImport:
    """A finder that lets the later ones find a module, and calls `then` once that has run."""

    name: str
    then: Callable[[ModuleType], None]

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if name == self.name else ():
            if (spec := finder.find_spec(name, path, target)) is not None:
                spec.loader = cast(Any, _ThenCalling(spec.loader, self.then))
                return spec
        return None


def install() -> None:
    hooks: dict[str, Callable[[ModuleType], None]] = {
        "tvm_ffi": _register,
        "torch._dynamo.backends.registry": _register_backend,
    }
    for name, register in hooks.items():
        if (module := sys.modules.get(name)) is not None:
            register(module)
        else:
            sys.meta_path.insert(0, _AfterImport(name, register))
