"""The arrays that `byoc run` passes: those in the user's files, and random ones."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ..codegen.dtypes import numpy_type
from ..codegen.errors import ByocError
from ..signature import Parameter, check_size_names, size_value, symbols_in


def _read(parameter: Parameter, path: str) -> np.ndarray:
    try:
        array = np.load(path, allow_pickle=False)
    except (ValueError, EOFError) as error:
        raise ByocError(f"{path}: not a NumPy .npy file: {error}") from error
    if not isinstance(array, np.ndarray):
        raise ByocError(f"{path}: give one .npy file for each parameter, not an archive")
    if parameter.dtype is None:
        return array
    wanted = numpy_type(parameter.dtype)
    # .npy stores bf16 and FP8 as raw bytes.
    if array.dtype.kind == "V" and array.dtype.itemsize == wanted.itemsize:
        return array.view(wanted)
    if array.dtype != wanted:
        raise ByocError(f"{path} holds {array.dtype}, but {parameter.name} is {parameter.dtype}")
    return array


def _random(dtype: np.dtype, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
    if dtype.kind in "biu":
        # Zeros and ones are valid as indices and as masks.
        return np.asarray(rng.integers(0, 2, shape)).astype(dtype)
    # Scaled like weights, so that a deep model stays within fp16.
    values = rng.standard_normal(shape, np.float32) / math.sqrt(max([1, *shape[-2:]]))
    return np.asarray(values).astype(dtype)


def arrays_for(
    parameters: Sequence[Parameter],
    files: Iterable[tuple[str, str]],
    sizes: dict[str, int],
    seed: int,
) -> list[np.ndarray]:
    """`files` are by parameter. Their shapes give the symbolic sizes that `sizes` leaves out."""
    by_name = {parameter.name: parameter for parameter in parameters}
    declared = [size for parameter in parameters for size in parameter.shape or ()]
    check_size_names(sizes, [name for size in declared for name in symbols_in(size)])
    given = {}
    for name, path in files:
        if name not in by_name:
            raise ByocError(f"there is no parameter {name}; there are {', '.join(by_name)}")
        given[name] = _read(by_name[name], path)
        found = zip(by_name[name].shape or (), given[name].shape, strict=False)
        sizes = {size: value for size, value in found if isinstance(size, str)} | sizes
    rng = np.random.default_rng(seed)

    def array(parameter: Parameter) -> np.ndarray:
        name, dtype = parameter.name, parameter.dtype
        if dtype is None or parameter.shape is None:
            if name not in given:
                raise ByocError(f"the type of {name} is not fully known; give it with --input")
            return given[name]
        shape = tuple(size_value(size, sizes) for size in parameter.shape)
        if name in given and given[name].shape != shape:
            raise ByocError(f"{name} must have the shape {shape}, not {given[name].shape}")
        try:
            return given[name] if name in given else _random(numpy_type(dtype), shape, rng)
        except ValueError as error:
            raise ByocError(f"{name} cannot have the shape {shape}: {error}") from error

    return list(map(array, parameters))
