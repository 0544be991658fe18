"""Computes a norm spec with NumPy, through the same strides that the kernel gets."""

from collections.abc import Sequence

import numpy as np

from ..expr import scalars
from ..gemm.evaluate import normalised, operand_rows
from .spec import NormSpec, Stage


def evaluate(spec: NormSpec, arrays: Sequence[np.ndarray], symbols: Sequence[int]) -> None:
    shape = rows, width = spec.rows.value(symbols), spec.width.value(symbols)
    if rows * width == 0:
        return

    def run(stage: Stage, *products: np.ndarray) -> np.ndarray:
        operands = [operand_rows(operand, width, arrays, symbols) for operand in stage.operands]
        values = scalars.evaluate(stage.steps, products, operands)
        if stage.result is not None:
            arrays[stage.result].reshape(shape)[...] = values
        return np.broadcast_to(values, shape)

    run(spec.epilogue, normalised(run(spec.prologue), spec.centred, spec.epsilon))
