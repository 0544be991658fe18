"""The commands about this installation."""

import ctypes.util
import importlib.metadata
import os
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from tabulate import tabulate

from ..caching import store as builds
from ..codegen import gpu
from ..codegen.errors import ByocError
from ..codegen.toolchain import cache as compiled_files
from ..codegen.toolchain import compilers


def patterns(_args: Namespace) -> None:
    from ..patterns.registry import current

    registry = current()

    def targets(entry: Any) -> str:
        if backend := registry.backends.get(entry.backend):
            return ", ".join(backend.targets)
        return "cpu, cuda" if entry.lower else "none: register_backend was not called"

    rows = [
        [e.name, ", ".join(sorted(e.root_ops or ["any"])), ", ".join(e.arg_patterns), targets(e)]
        for e in registry.entries
    ]
    print(tabulate(rows, ["entry", "matches at", "arg patterns", "targets"]))


def cache(args: Namespace) -> None:
    count, size = compiled_files.usage()
    records, taken = builds.usage()
    limit = f"at most {compiled_files.most_bytes() / 2**20:.0f} MiB"
    if args.action == "clear":
        compiled_files.clear()
        builds.clear()
    verb = "removed " if args.action == "clear" else ""
    print(f"{compiled_files.root()}:")
    print(f"{verb}{count} compiled files, {size / 2**20:.1f} MiB of {limit}")
    print(f"{verb}{records} records of builds, {taken / 2**20:.1f} MiB of {limit}")


def _version(distribution: str, wanted: str) -> str:
    try:
        found = importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        found = "none"
    if not found.startswith(wanted):
        raise ByocError(f"found {found}; run: pip install '{distribution}=={wanted}.*'")
    return found


def _nvcc() -> str:
    nvcc = compilers.find_nvcc()
    return f"{nvcc.version} at {nvcc.path}"


def _test_compile() -> str:
    source = '#include <cute/config.hpp>\nextern "C" __global__ void probe() {}\n'
    compilers.device_job(source, gpu.HOPPER).run()
    compilers.host_job('#include "byoc/host/entry.h"\n').run()
    return f"works, with the cache in {compiled_files.root()}"


def _gpu() -> str:
    card = gpu.local_gpu()
    if card is None:
        return "none: builds work with --arch, and runs use the cpu target"
    gpu.tvm_device()
    return f"{card.name} ({card.arch})"


def _optional(distribution: str, extra: str, use: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return f"none; for {use}, run pip install '.[{extra}]' in the tvm-byoc checkout"


def _nccl() -> str:
    if chosen := os.environ.get("BYOC_NCCL_LIBRARY"):
        try:
            ctypes.CDLL(chosen)
        except OSError as error:
            raise ByocError(f"BYOC_NCCL_LIBRARY cannot be loaded: {error}") from error
        return chosen
    wheel = _optional("nvidia-nccl-cu13", "nccl", "collectives on GPUs")
    return (wheel.startswith("none") and ctypes.util.find_library("nccl")) or wheel


def doctor(_args: Namespace) -> int:
    checks: dict[str, Callable[[], object]] = {
        "apache-tvm": lambda: _version("apache-tvm", "0.27.0"),
        "apache-tvm-ffi": lambda: _version("apache-tvm-ffi", "0.1.14"),
        "CUTLASS": compilers.cutlass_include_dir,
        "C++ compiler": lambda: compilers.cxx_version(compilers.find_cxx()),
        "nvcc": _nvcc,
        "compiling": _test_compile,
        "GPU": _gpu,
        "onnx": lambda: _optional("onnx", "onnx", ".onnx files"),
        "torch": lambda: _optional("torch", "torch", ".pt2 files and PyTorch modules"),
        "NCCL": _nccl,
        "mpi4py": lambda: _optional("mpi4py", "mpi", "collectives on the CPU"),
    }
    rows = []
    for name, check in checks.items():
        try:
            rows.append(["ok", name, str(check())])
        except ByocError as error:
            rows.append(["PROBLEM", name, str(error)])
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))
    return int(any(row[0] != "ok" for row in rows))
