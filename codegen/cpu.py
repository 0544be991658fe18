"""The entry point of every region of a `target="cpu"` build."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .errors import ByocError
from .expr.dtypes import numpy_type
from .families import family_of, spec_from_json

_parse = functools.lru_cache(maxsize=1024)(spec_from_json)


def _in_place(tensor: Any, dtype: str) -> np.ndarray:
    """NumPy's DLPack import knows neither bf16 nor FP8, so the memory is wrapped directly."""
    size = math.prod(tensor.shape) * numpy_type(dtype).itemsize
    memory: Any = (ctypes.c_char * size).from_address(tensor.data_ptr()) if size else bytearray()
    return np.frombuffer(memory, numpy_type(dtype)).reshape(tuple(tensor.shape))


def run_region(spec_json: str, *arguments: Any, open_channel: Callable[..., Any]) -> None:
    """Evaluate a spec with NumPy. The arguments are those of its CUDA entry point."""
    spec = _parse(str(spec_json))
    symbols = [arguments[at].shape[axis] // by for at, axis, by in spec.symbol_sources()]
    arrays: list[np.ndarray] = []
    for tensor in spec.tensors:
        shape = tensor.sizes(symbols)
        if tensor.argument is None:
            arrays.append(
                np.frombuffer(tensor.data or b"", numpy_type(tensor.dtype)).reshape(shape)
            )
            continue
        given = arguments[tensor.argument]
        found = (str(given.dtype), tuple(given.shape))
        if found != (tensor.dtype, shape):
            raise ByocError(
                f"argument {tensor.argument} must be {tensor.dtype, shape}, not {found}"
            )
        on_cpu = given.device.dlpack_device_type() == 1
        if not on_cpu or not (given.is_contiguous() or 0 in shape):
            raise ByocError(f"argument {tensor.argument} must be a contiguous tensor on the CPU")
        arrays.append(_in_place(given, tensor.dtype))
    arrays += [np.empty(t.sizes(symbols), numpy_type(t.dtype)) for t in spec.workspaces()]
    for output, source in spec.in_place().items():
        arrays[output][...] = arrays[source]
    family = family_of(spec)
    names = [getattr(spec, "channel", None)] if "communicates" in spec.effects() else []
    family.evaluate(spec, arrays, symbols, *map(open_channel, names))
