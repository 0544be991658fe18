"""Computes a GEMM spec with NumPy, through the same strides that the kernels get."""

from collections.abc import Sequence

import numpy as np

from ..errors import ByocError
from ..expr import scalars
from ..expr.dtypes import DTYPES
from ..expr.sizes import ONE, Mode, Modes, Size, varies
from .spec import GemmSpec, Matrix, Operand


def operand_rows(
    operand: Operand, width: int, arrays: Sequence[np.ndarray], symbols: Sequence[int]
) -> np.ndarray:
    """What each row of a result of that width reads of an epilogue's operand."""
    starts = np.zeros(1, np.int64)
    for mode in operand.rows:
        steps = np.arange(mode.extent.value(symbols)) * mode.stride.value(symbols)
        starts = np.add.outer(starts, steps).ravel()
    length = width if operand.by_column else 1
    return arrays[operand.tensor].reshape(-1, length)[starts // length]


def normalised(rows: np.ndarray, centred: bool, epsilon: float) -> np.ndarray:
    x: np.ndarray = rows.astype(np.float32)
    with np.errstate(all="ignore"):
        if centred:
            # The second time takes off what rounding left of the mean.
            for _ in range(2):
                x -= x.mean(axis=-1, keepdims=True)
        return x / np.sqrt(np.square(x).mean(axis=-1, keepdims=True) + np.float32(epsilon))


def evaluate(spec: GemmSpec, arrays: Sequence[np.ndarray], symbols: Sequence[int]) -> None:
    """Fill the outputs among `arrays`, which stand for `spec.tensors`."""
    for left, right in spec.equal_sizes:
        if left.value(symbols) != right.value(symbols):
            sizes = f"{left.value(symbols)} and {right.value(symbols)}"
            raise ByocError(f"the inner sizes of a matmul differ: {sizes}")
    integers = DTYPES[spec.a_dtype].computes_as == "int"
    batch, m, k = (size.value(symbols) for size in (spec.batch, spec.m, spec.k))

    def gather(tensor: int, modes: Modes, start: int | None = None) -> np.ndarray:
        flat = arrays[tensor].reshape(-1)[start:]
        shape = [mode.extent.value(symbols) for mode in modes]
        strides = [mode.stride.value(symbols) * flat.itemsize for mode in modes]
        bits = np.lib.stride_tricks.as_strided(flat.view(f"u{flat.itemsize}"), shape, strides)
        return bits.view(flat.dtype)

    def matrices(matrix: Matrix, extent: Size) -> np.ndarray:
        strides = (matrix.leading, ONE) if matrix.k_major else (ONE, matrix.leading)
        outer = matrix.batch if varies(matrix.batch) else ()
        modes = (*outer, Mode(extent, strides[0]), Mode(spec.k, strides[1]))
        view = gather(matrix.tensor, modes, matrix.start)
        # float64 sums of 8-bit products are exact, and BLAS has no integers.
        wide = view.astype(np.float64 if integers else np.float32)
        return wide.reshape(batch if outer else 1, extent.value(symbols), k)

    a = matrices(spec.a, spec.m)
    if norm := spec.norm:
        vectors = [arrays[vector].reshape(-1) for vector in norm.vectors]
        a = scalars.evaluate(norm.steps, [normalised(a, norm.centred, norm.epsilon)], vectors)
        a = scalars.convert(a, spec.a_dtype).astype(np.float32)
    for output in spec.outputs:
        n = output.n.value(symbols)
        if batch * m * n == 0:
            continue
        with np.errstate(all="ignore"):
            products = [a @ matrices(weight, output.n).mT for weight in output.weights]
        if integers:
            products = [product.astype(np.int64) for product in products]
        operands = []
        for operand in output.operands:
            rows = operand.rows if varies(operand.rows) else ()
            columns = Mode(output.n if operand.by_column else ONE, ONE)
            view = gather(operand.tensor, (*rows, columns), operand.start)
            operands.append(view.reshape((batch, m, -1) if rows else -1))
        result = scalars.evaluate(spec.epilogue, products, operands)
        arrays[output.tensor].reshape(batch, m, n)[...] = result
