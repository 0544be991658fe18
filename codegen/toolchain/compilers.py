"""Finds nvcc, g++ and the headers, and runs the compilers through the cache."""

import functools
import importlib.util
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..errors import ToolchainError
from ..gpu import archs_in
from . import cache
from .process import run_guarded

INCLUDE_DIR = Path(__file__).resolve().parents[1] / "include"
OLDEST_NVCC = (12, 4)

_INSTALL_NVCC = "Install the `cuda` extra (pip install '.[cuda]' in the tvm-byoc checkout)"
_DEVICE_FLAGS = ("-fatbin", "-std=c++17", "-O3", "-DNDEBUG", "--expt-relaxed-constexpr")
HOST_FLAGS = ("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique")
_LOCAL_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)


@dataclass(frozen=True)
class Nvcc:
    path: Path
    version: str
    include_dir: Path


def _package_folders(name: str) -> list[Path]:
    found = importlib.util.find_spec(name)
    return [Path(folder) for folder in (found and found.submodule_search_locations) or ()]


def _package_path(name: str, relative: str, distribution: str) -> Path:
    for folder in _package_folders(name):
        if (folder / relative).exists():
            return folder / relative
    raise ToolchainError(f"{name}/{relative} is missing. Run: pip install {distribution}")


def cutlass_include_dir() -> Path:
    return _package_path("cutlass_library", "source/include", "nvidia-cutlass==4.2.0.0")


def ffi_include_dir() -> Path:
    return _package_path("tvm_ffi", "include", "apache-tvm-ffi")


def find_nvcc() -> Nvcc:
    """`$BYOC_NVCC`, else NVIDIA's wheel, `$CUDA_HOME`, the `PATH` or /usr/local/cuda."""
    if chosen := os.environ.get("BYOC_NVCC"):
        if found := shutil.which(chosen):
            return _inspect_nvcc(found)
        raise ToolchainError(f"BYOC_NVCC names {chosen}, which is no program. Correct or unset it.")
    places = [str(folder / "cu13/bin/nvcc") for folder in _package_folders("nvidia")]
    places += [os.path.expandvars("$CUDA_HOME/bin/nvcc"), "nvcc", "/usr/local/cuda/bin/nvcc"]
    for place in places:
        if found := shutil.which(place):
            return _inspect_nvcc(found)
    raise ToolchainError(f"nvcc was not found. {_INSTALL_NVCC}, or set BYOC_NVCC to its path.")


@functools.cache
def _inspect_nvcc(path: str) -> Nvcc:
    version = re.search(r"V((\d+)\.(\d+)\.\d+)", _run([path, "--version"]))
    if version is None or (int(version[2]), int(version[3])) < OLDEST_NVCC:
        oldest = ".".join(map(str, OLDEST_NVCC))
        raise ToolchainError(f"{path} is not nvcc {oldest} or later. {_INSTALL_NVCC}.")
    # Only nvcc knows its headers' folder: the program on the PATH may be a wrapper.
    steps = _run([path, "--dryrun", "-E", "-x", "cu", os.devnull])
    for folder in [*re.findall(r'"-I([^"]+)"', steps), "/usr/include"]:
        if (Path(folder) / "cuda.h").exists():
            return Nvcc(Path(path), version[1], Path(folder).resolve())
    raise ToolchainError(f"{path} has no cuda.h beside it. {_INSTALL_NVCC}.")


def identity() -> str:
    """The versions that a kernel's speed depends on."""
    header = (cutlass_include_dir() / "cutlass/version.h").read_text()
    cutlass = ".".join(re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", header))
    return f"nvcc {find_nvcc().version}, CUTLASS {cutlass}"


def find_cxx() -> str:
    chosen = os.environ.get("CXX") or "g++"
    if found := shutil.which(chosen):
        return found
    raise ToolchainError(f"{chosen} was not found. Install g++, or set CXX to a C++17 compiler.")


@functools.cache
def cxx_version(path: str) -> str:
    return _run([path, "--version"]).splitlines()[0]


def _run(command: Sequence[str | Path], scratch: Path | None = None) -> str:
    result = run_guarded(command, scratch)
    if result.returncode == 0:
        return result.stdout
    lines = result.stdout.strip().splitlines() or [f"exit status {result.returncode}"]
    cause = next((line for line in lines if re.search("error|fatal", line)), lines[-1]).strip()
    log = cache.root() / "logs" / f"{cache.digest(result.stdout)}.log"
    try:
        log.parent.mkdir(parents=True, exist_ok=True)
        log.write_text(" ".join(map(str, command)) + "\n" + result.stdout)
        advice = f"The whole output is in {log}; `byoc doctor` checks the toolchain."
    except OSError as error:
        advice = f"Its output cannot be saved in {log.parent}: {error.strerror}."
    raise ToolchainError(f"{Path(command[0]).name} failed: {cause}. {advice}")


def local_headers(source: str, include_dirs: Sequence[Path] = ()) -> dict[str, str]:
    """The text of every header that `source` includes in quotes, directly or not, by name."""
    headers: dict[str, str] = {}
    pending = _LOCAL_INCLUDE.findall(source)
    while pending:
        name = pending.pop()
        for folder in (INCLUDE_DIR, *include_dirs):
            if name not in headers and (folder / name).is_file():
                headers[name] = (folder / name).read_text("utf-8")
                pending += _LOCAL_INCLUDE.findall(headers[name])
    return headers


@dataclass(frozen=True)
class Job:
    """One compiler run, whose result the cache keeps."""

    key: str
    suffix: str
    produce: Callable[[Path], None]

    def cached(self) -> Path | None:
        return cache.lookup(self.key, self.suffix)

    def run(self) -> Path:
        return cache.fetch(self.key, self.suffix, self.produce)


def _job(
    command: Sequence[str | Path],
    tools: Sequence[str],
    files: Mapping[str, str | Path],
    suffix: str,
) -> Job:
    """Run `command` in a scratch folder that holds `files`: texts, or links to other files."""
    contents = [text if isinstance(text, str) else text.read_bytes() for text in files.values()]

    def produce(output: Path) -> None:
        with tempfile.TemporaryDirectory(prefix="byoc-") as scratch:
            folder = Path(scratch)
            for name, content in files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                if isinstance(content, str):
                    (folder / name).write_text(content, "utf-8")
                else:
                    (folder / name).symlink_to(content.absolute())
            _run([*command, "-I.", "-o", "output"], folder)
            shutil.move(folder / "output", output)

    return Job(cache.digest(*tools, *files, *contents), suffix, produce)


def device_flags(target: str) -> list[str]:
    """For a fatbin. Its PTX, absent for `sm_90a`, lets later cards run it."""
    flags = list(_DEVICE_FLAGS)
    for arch in archs_in(target):
        virtual = arch.replace("sm_", "compute_")
        code = arch if arch.endswith("a") else f"[{arch},{virtual}]"
        flags.append(f"-gencode=arch={virtual},code={code}")
    return flags


def device_job(
    source: str, target: str, *, include_dirs: Sequence[Path] = (), flags: Sequence[str] = ()
) -> Job:
    """CUDA source to a fatbin, with code for each of the target's architectures."""
    nvcc = find_nvcc()
    options = [*device_flags(target), *flags]
    cutlass = cutlass_include_dir()
    command = [str(nvcc.path), *options, "-ccbin", find_cxx(), f"-I{cutlass}", "kernel.cu"]
    files = {"kernel.cu": source, **local_headers(source, include_dirs)}
    return _job(command, [identity(), *options], files, ".fatbin")


def ptx(source: str, arch: str) -> str:
    """The PTX that nvcc makes of `source`. The cache does not keep it."""
    options = [flag for flag in _DEVICE_FLAGS if flag != "-fatbin"] + ["-ptx", f"-arch={arch}"]
    paths = ["-ccbin", find_cxx(), f"-I{cutlass_include_dir()}"]
    files = {"kernel.cu": source, **local_headers(source)}
    job = _job([find_nvcc().path, *options, *paths, "kernel.cu"], [], files, ".ptx")
    with tempfile.TemporaryDirectory(prefix="byoc-") as scratch:
        job.produce(output := Path(scratch, "kernel.ptx"))
        return output.read_text()


def assembly_job(ptx: str, entries: Sequence[str], arch: str) -> Job:
    """Some kernels of a PTX file to a fatbin."""
    code = f"-gencode=arch={arch.replace('sm_', 'compute_')},code={arch}"
    options = ["-fatbin", code, f"--entries={','.join(entries)}"]
    command = [str(find_nvcc().path), *options, "-ccbin", find_cxx(), "kernels.ptx"]
    return _job(command, [identity(), *options], {"kernels.ptx": ptx}, ".fatbin")


def host_job(
    source: str,
    *,
    embedded: Mapping[str, Path] | None = None,
    shared: bool = False,
    include_dirs: Sequence[Path] = (),
) -> Job:
    """C++ source to an object, or to a shared library that `tvm_ffi.load_module` opens.

    `embedded` gives the files that the source names in `BYOC_EMBED`.
    """
    compiler, nvcc, ffi = find_cxx(), find_nvcc(), ffi_include_dir()
    options = [*HOST_FLAGS, "-shared" if shared else "-c"]
    # The messages in TVM's headers name their files, and a library should not hold this path.
    paths = [f"-I{nvcc.include_dir}", f"-I{ffi}", f"-fmacro-prefix-map={ffi}/="]
    command = [compiler, *options, *paths, "host.cc"]
    tools = [cxx_version(compiler), nvcc.version, *options]
    files: dict[str, str | Path] = {"host.cc": source, **local_headers(source, include_dirs)}
    files.update(embedded or {})
    return _job(command, tools, files, ".so" if shared else ".o")
