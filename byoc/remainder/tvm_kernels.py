"""Has TVM compile what no region took, down to machine code.

Left alone, TVM on a machine without a GPU stores its kernels as CUDA source, which every load of
the library then compiles through Python. Here they go through nvcc and the cache instead.
"""

import functools
import logging
import os
import threading
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import tvm
import tvm_ffi

from ..codegen import gpu
from ..codegen.errors import ToolchainError
from ..codegen.toolchain import compilers
from ..compiler import blame
from . import (
    arithmetic,
    bytecode,
    device_code,
    empty_constants,
    host_waits,
    launches,
    pipeline,
    schedules,
    streams,
)

_KEEP_SOURCE = "TVM_COMPILE_FORCE_FALLBACK"
_CUDA_OPTIONS = {
    "tirx.use_async_copy": True,
    # It moves terms such as `n * 64` to the host, and the kernel no longer knows that its vectors
    # are aligned. nvcc finds common subexpressions itself.
    "tirx.disable_cse_tir": True,
}
# On the CPU a fused kernel is a row of loops, and LLVM's time grows faster than their count.
_CPU_OPTIONS = {"relax.FuseOps.max_depth": 12}
_log = logging.getLogger("byoc")
_environment_lock = threading.Lock()


def cuda_target(target: str) -> Any:
    """For several architectures, that of the oldest: its source compiles for the later ones too."""
    arch = gpu.archs_in(target)[0]
    limits = {"max_num_threads": 1024, "max_shared_memory_per_block": 48 << 10}
    return tvm.target.Target({"kind": "cuda", "arch": arch, **limits}, host="llvm")


@contextmanager
def _kernels_as_source() -> Iterator[None]:
    with _environment_lock:
        before = os.environ.get(_KEEP_SOURCE)
        os.environ[_KEEP_SOURCE] = "1"
        try:
            yield
        finally:
            if before is None:
                del os.environ[_KEEP_SOURCE]
            else:
                os.environ[_KEEP_SOURCE] = before


def _with_options(options: dict[str, Any]) -> Any:
    """The caller's `PassContext`, with the options that it does not set itself."""
    outer = tvm.transform.PassContext.current()
    passes = outer.required_pass, outer.disabled_pass
    return tvm.transform.PassContext(outer.opt_level, *passes, config={**options, **outer.config})


@functools.cache
def _native_helper() -> Any:
    job = compilers.host_job('#include "byoc/host/compiled_cuda_module.h"\n', shared=True)
    return tvm_ffi.load_module(str(job.run()))


def _with_machine_code(module: Any, arch: str) -> Any:
    if module.kind == "cuda":
        source = device_code.INCLUDE + module.inspect_source()
        fatbin = compilers.device_job(source, arch, flags=["-w"]).run()
        return _native_helper()["with_fatbin"](module, fatbin.read_bytes())
    imports = [_with_machine_code(child, arch) for child in module.imports]
    module.clear_imports()
    for child in imports:
        module.import_module(child)
    return module


class _Build:
    def __init__(self, arch: str, allocator: str | None) -> None:
        self._arch, self._allocator = arch, allocator
        cpu = tvm.target.Target(arithmetic.CPU_TARGET)
        self._target = cpu if arch == "cpu" else cuda_target(arch)
        # TVM launches a kernel in one way on every card, and only Hopper's code waits.
        self._passes = {
            "cpu": arithmetic.CPU_PIPELINE,
            gpu.HOPPER: launches.OVERLAPPING_PIPELINE,
        }.get(arch, launches.PLAIN_PIPELINE)

    def executable(self, mod: tvm.IRModule) -> Any:
        """With fusion and fast schedules wherever those build."""
        with blame.stage("TVM has no kernel for these operands and attributes"):
            lowered = pipeline.lowered(mod, self._target)
        try:
            with blame.stage("TVM cannot fuse its kernels"):
                fused = pipeline.fused(lowered, self._target)
            return self._of_kernels(fused)
        except blame.Failure as failure:
            executable = self._of_kernels(lowered)
            _log.warning("no kernels are fused, since %s", failure)
            return executable

    def _of_kernels(self, mod: tvm.IRModule) -> Any:
        with blame.stage("TVM cannot schedule its kernel"):
            mod = pipeline.prepared(mod, self._target)
        try:
            return self._linked(self._scheduled(mod))
        except blame.Failure:
            if self._arch == "cpu" or not (plain := self._unbuildable(mod)):
                raise
        executable = self._linked(self._scheduled(mod, plain))
        _log.warning("these kernels build only with a plain schedule: %s", ", ".join(plain))
        return executable

    def _scheduled(self, mod: tvm.IRModule, plain: Container[str] = ()) -> tvm.IRModule:
        with blame.stage("TVM cannot schedule its kernel"):
            return schedules.scheduled(mod, self._target, plain)

    def _linked(self, kernels: tvm.IRModule) -> Any:
        with blame.stage("TVM's virtual machine cannot run it"):
            kernels = empty_constants.as_views(kernels)
            lowered = bytecode.to_bytecode_form(kernels, self._target, self._allocator)
            lowered = lowered if self._arch == "cpu" else self._for_cards(lowered)
        with blame.stage(f"TVM cannot generate its code for {self._arch}"):
            built = tvm.compile(
                lowered, self._target, relax_pipeline=None, tir_pipeline=self._passes
            )
        self._compile_cuda(built.mod)
        return built

    def _for_cards(self, mod: tvm.IRModule) -> tvm.IRModule:
        mod = host_waits.inserted(mod)
        # A caller's own allocator answers for its streams.
        if self._allocator and len(gpu.archs_in(self._arch)) == 1:
            return mod
        return streams.served(mod, self._arch)

    def _compile_cuda(self, module: Any) -> None:
        if self._arch == "cpu":
            return
        try:
            _with_machine_code(module, self._arch)
        except ToolchainError as error:
            # If the tools fail whatever the source, that is the error to give.
            _native_helper()
            compilers.device_job("", self._arch).run()
            raise blame.Failure("nvcc refuses the CUDA that TVM generates for it") from error

    def _unbuildable(self, mod: tvm.IRModule) -> list[str]:
        def build(names: Sequence[str]) -> None:
            kernels = {name: mod[name].with_attr("global_symbol", name) for name in names}
            with blame.stage("it does not build"):
                scheduled = self._scheduled(tvm.IRModule(kernels))
                built = tvm.tirx.build(scheduled, self._target, self._passes)
            self._compile_cuda(built)

        functions = mod.functions_items()
        names = [str(var.name_hint) for var, f in functions if isinstance(f, tvm.tirx.PrimFunc)]
        return [name for name, _ in blame.failing(sorted(names), build)]


def build(mod: tvm.IRModule, arch: str, allocator: str | None = None) -> Any:
    """`arch` may be `cpu`, or several. `allocator` names a packed function that gives memory."""
    job = _Build(arch, allocator)
    with (
        nullcontext() if arch == "cpu" else _kernels_as_source(),
        _with_options(_CPU_OPTIONS if arch == "cpu" else _CUDA_OPTIONS),
        blame.named(mod, "TVM cannot build it", job.executable),
    ):
        return job.executable(mod)
