"""One view of any DLPack tensor or NumPy array: where it lies, and what it holds."""

import math
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import tvm_ffi

from .errors import CollectiveUsageError

_CPU, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13  # DLDeviceType


def cuda_index(value: Any) -> int | None:
    """The card that holds a DLPack tensor; None for any other value."""
    kind, index = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (_CPU, 0)
    return index if kind in (_CUDA, _MANAGED) else None


def place_name(device: int | None) -> str:
    return "the host" if device is None else f"cuda:{device}"


@dataclass(frozen=True, eq=False)
class Buffer:
    tensor: Any
    address: int
    shape: tuple[int, ...]
    dtype: str
    itemsize: int
    device: int | None  # None is the host.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def overlaps(self, other: "Buffer | None") -> bool:
        if other is None or other.device != self.device:
            return False
        end = min(self.address + self.nbytes, other.address + other.nbytes)
        return max(self.address, other.address) < end

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (self.address, False)
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": data}

    def as_bytes(self) -> np.ndarray:
        """A host buffer's memory, flat."""
        return np.asarray(self) if self.nbytes else np.empty(0, np.uint8)

    def as_values(self) -> np.ndarray:
        """A host buffer's elements, flat. The type must be one that can be reduced."""
        return self.as_bytes().view(ml_dtypes.bfloat16 if self.dtype == "bfloat16" else self.dtype)


def as_buffer(tensor: Any, role: str, *, written: bool = False) -> Buffer:
    if isinstance(tensor, np.ndarray):
        # NumPy's own DLPack export refuses bfloat16 and read-only arrays.
        if tensor.dtype.hasobject or not tensor.dtype.isnative:
            raise CollectiveUsageError(f"{role} has type {tensor.dtype}, which cannot be sent")
        if written and not tensor.flags.writeable:
            raise CollectiveUsageError(f"{role} is read-only")
        contiguous = tensor.flags.c_contiguous
        address = tensor.__array_interface__["data"][0]
        buffer = Buffer(tensor, address, tensor.shape, tensor.dtype.name, tensor.itemsize, None)
    else:
        view = _import_dlpack(tensor, role)
        if view.__dlpack_device__()[0] not in (_CPU, _CUDA, _PINNED, _MANAGED):
            raise CollectiveUsageError(f"{role} is on {view.device}, not the host or a CUDA device")
        itemsize, spare_bits = divmod(view.dtype.bits, 8)
        if spare_bits:
            raise CollectiveUsageError(f"{role} has type {view.dtype}; view it as whole bytes")
        contiguous = view.is_contiguous()
        device = cuda_index(view)
        shape, dtype = tuple(view.shape), str(view.dtype)
        buffer = Buffer(tensor, view.data_ptr(), shape, dtype, itemsize * view.dtype.lanes, device)
    if not contiguous:
        raise CollectiveUsageError(f"{role} is not contiguous; pass a contiguous copy")
    return buffer


def _import_dlpack(tensor: Any, role: str) -> Any:
    if not hasattr(tensor, "__dlpack__"):
        raise CollectiveUsageError(f"{role} must be a DLPack tensor, not {type(tensor).__name__}")
    try:
        view = tvm_ffi.from_dlpack(tensor)
    except (BufferError, RuntimeError, TypeError) as error:
        raise CollectiveUsageError(f"{role} cannot be shared through DLPack: {error}") from error
    try:
        str(view.dtype)
    except ValueError as error:
        raise CollectiveUsageError(
            f"{role} has a type that TVM does not know, such as complex; view it as real numbers"
        ) from error
    return view


def require_alike(what: str, first: Buffer, second: Buffer) -> None:
    if first.device != second.device:
        places = f"{place_name(first.device)} and {place_name(second.device)}"
        raise CollectiveUsageError(f"{what}: the buffers are on {places}")
    if first.dtype != second.dtype:
        raise CollectiveUsageError(f"{what}: the buffers are {first.dtype} and {second.dtype}")
