"""The element types that regions read and write."""

from dataclasses import dataclass
from typing import Literal

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class DType:
    numpy: type
    bytes: int
    cuda: str
    computes_as: Literal["float", "int", "long", "bool"]


DTYPES = {
    "float16": DType(np.float16, 2, "byoc::f16", "float"),
    "bfloat16": DType(ml_dtypes.bfloat16, 2, "byoc::bf16", "float"),
    "float32": DType(np.float32, 4, "float", "float"),
    "float8_e4m3fn": DType(ml_dtypes.float8_e4m3fn, 1, "byoc::e4m3", "float"),
    "float8_e5m2": DType(ml_dtypes.float8_e5m2, 1, "byoc::e5m2", "float"),
    "int8": DType(np.int8, 1, "int8_t", "int"),
    "uint8": DType(np.uint8, 1, "uint8_t", "int"),
    "int32": DType(np.int32, 4, "int", "int"),
    "int64": DType(np.int64, 8, "int64_t", "long"),
    "bool": DType(np.bool_, 1, "bool", "bool"),
}
# Only pointwise kernels compute in 64 bits.
EPILOGUE_DTYPES = DTYPES.keys() - {"int64"}
FP8 = ("float8_e4m3fn", "float8_e5m2")
CODES = ("int8", "uint8", *FP8)  # what values are quantised to


def numpy_type(dtype: str) -> np.dtype:
    """Also of the types that regions only move."""
    return np.dtype(DTYPES[dtype].numpy if dtype in DTYPES else dtype)


def is_narrow_float(dtype: str) -> bool:
    return DTYPES[dtype].computes_as == "float" and DTYPES[dtype].bytes < 4


def epsilon(dtype: str) -> float:
    return float(ml_dtypes.finfo(DTYPES[dtype].numpy).eps)
