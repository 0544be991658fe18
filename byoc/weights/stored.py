"""A tensor that stays in its file, and is read a piece at a time."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes  # noqa: F401  (gives NumPy the names bfloat16 and float8_...)
import numpy as np

from ..codegen.errors import ByocError

PIECE_BYTES = 1 << 22


@dataclass(frozen=True)
class Stored:
    """`pieces` gives its bytes in row-major order, as flat `uint8` arrays of whole elements."""

    dtype: str
    shape: tuple[int, ...]
    pieces: Callable[[], Iterable[np.ndarray]]
    file: Path | None = None

    @staticmethod
    def in_file(dtype: str, shape: Iterable[int], file: Path, offset: int) -> "Stored":
        def pieces() -> Iterator[np.ndarray]:
            with file.open("rb") as stream:
                stream.seek(offset)
                for start in range(0, stored.bytes, PIECE_BYTES):
                    wanted = min(PIECE_BYTES, stored.bytes - start)
                    if len(data := stream.read(wanted)) < wanted:
                        raise ByocError(f"{file} is cut short")
                    yield np.frombuffer(data, np.uint8)

        stored = Stored(dtype, tuple(shape), pieces, file)
        return stored

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def array(self) -> np.ndarray:
        data = np.concatenate([np.empty(0, np.uint8), *self.pieces()])
        return data.view(self.dtype).reshape(self.shape)

    def crc32(self) -> int:
        value = 0
        for piece in self.pieces():
            value = zlib.crc32(piece.data, value)
        return value

    def largest(self) -> float:
        """The largest finite magnitude among its floating-point numbers, or zero."""
        return max((largest_in(piece, self.dtype) for piece in self.pieces()), default=0.0)


def largest_in(piece: np.ndarray, dtype: str) -> float:
    sizes = np.abs(piece.view(dtype).astype(np.float32, copy=False))
    largest = sizes.max(initial=0)
    return float(largest if np.isfinite(largest) else sizes[np.isfinite(sizes)].max(initial=0))
