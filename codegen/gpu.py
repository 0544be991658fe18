"""Architecture names, and what the driver says of this machine's GPU."""

import ctypes
import functools
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .errors import ByocError

HOPPER = "sm_90a"
_KNOWN_CAPABILITIES = (80, 86, 87, 89, 90, 100, 103, 110, 120, 121)
# CUdevice_attribute
_CLOCK_KHZ, _SM_COUNT, _MEMORY_KHZ, _BUS_BITS, _L2_BYTES = 13, 16, 36, 37, 38
_MAJOR, _MINOR = 75, 76


@dataclass(frozen=True)
class Gpu:
    """`megahertz` and `bandwidth`, in bytes per microsecond, are peaks; 0 if they are not known."""

    name: str
    capability: int
    sm_count: int
    l2_bytes: int
    megahertz: float = 0
    bandwidth: float = 0

    @property
    def arch(self) -> str:
        return canonical_arch(f"sm_{self.capability}")

    def picks(self, target: str) -> str | None:
        """The newest of the target's architectures that it runs; host/cards.h has the same rule.

        Hopper's own instructions exist on no other card; other code runs on every later one.
        """
        for arch in reversed(archs_in(target)):
            if self.capability == 90 if arch == HOPPER else self.capability >= _capability(arch):
                return arch
        return None

    def runs(self, target: str) -> bool:
        return self.picks(target) is not None


def canonical_arch(name: str) -> str:
    """`sm_90`, `SM90a` and `90` all mean `sm_90a`; other cards have no suffix."""
    parsed = re.fullmatch(r"(?:sm_?)?(\d+)[af]?", name.strip().lower())
    if parsed is None or int(parsed[1]) not in _KNOWN_CAPABILITIES:
        known = ", ".join(canonical_arch(str(number)) for number in _KNOWN_CAPABILITIES)
        raise ByocError(f"cannot build for {name!r}: the targets are {known} and cpu")
    return HOPPER if parsed[1] == "90" else f"sm_{parsed[1]}"


def _capability(arch: str) -> int:
    return int(arch.removeprefix("sm_").removesuffix("a"))


def canonical_target(names: str) -> str:
    """One architecture, or several as in `sm_80,sm_90a`: each once, and the oldest first."""
    archs = set(map(canonical_arch, re.findall(r"[^,;\s]+", names) or [names]))
    return ",".join(sorted(archs, key=_capability))


def archs_in(target: str) -> list[str]:
    return target.split(",")


def checked(returned: Sequence[Any]) -> Any:
    """The value that a call of cuda-bindings' driver returned, unless its status is an error."""
    status, *values = returned
    if status.name != "CUDA_SUCCESS":
        raise ByocError(f"the GPU reported {status.name}")
    return values[0] if values else None


@functools.cache
def primary_context(index: int) -> Any:
    from cuda.bindings import driver

    checked(driver.cuInit(0))
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))


@contextmanager
def using_card(index: int) -> Iterator[None]:
    """Driver calls need a current context, and a new thread has none."""
    from cuda.bindings import driver

    checked(driver.cuCtxPushCurrent(primary_context(index)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def load_tvms_cuda_library(folder: Path) -> None:
    """If it can be. TVM skips it when it runs without its compiler, or finds no libcudart."""
    from cuda import pathfinder

    with suppress(OSError, pathfinder.DynamicLibNotFoundError):
        pathfinder.load_nvidia_dynamic_lib("cudart")
        ctypes.CDLL(str(folder / "libtvm_runtime_cuda.so"))


def tvm_device(index: int | None = None) -> Any:
    """TVM's handle of a card, by default the one in use; raises if TVM cannot use it."""
    import tvm

    if not tvm.runtime.enabled("cuda"):
        load_tvms_cuda_library(Path(tvm.__path__[0], "lib"))
    device = tvm.runtime.cuda(index_in_use() if index is None else index)
    if not device.exist:
        raise ByocError(
            "TVM finds no GPU: it needs a card, a CUDA 13 driver, and libcudart.so.13 from the "
            "`cuda` extra or a toolkit"
        )
    return device


@functools.cache
def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


def index_in_use() -> int:
    """The card whose context is current in this thread; without one, the first."""
    index, driver = ctypes.c_int(), _driver()
    return 0 if driver is None or driver.cuCtxGetDevice(ctypes.byref(index)) else index.value


def local_gpu() -> Gpu | None:
    """The GPU in use, or None without a driver or a card."""
    return _gpu_at(index_in_use())


@functools.cache
def _gpu_at(index: int) -> Gpu | None:
    device, driver = ctypes.c_int(), _driver()
    if driver is None or driver.cuDeviceGet(ctypes.byref(device), index):
        return None

    def attribute(which: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), which, device)
        return value.value

    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    capability = attribute(_MAJOR) * 10 + attribute(_MINOR)
    # Memory moves data on both edges of its clock.
    bandwidth = 2 * attribute(_MEMORY_KHZ) / 1e3 * attribute(_BUS_BITS) / 8
    sizes = attribute(_SM_COUNT), attribute(_L2_BYTES)
    return Gpu(name.value.decode(), capability, *sizes, attribute(_CLOCK_KHZ) / 1e3, bandwidth)
