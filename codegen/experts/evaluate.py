"""Computes a grouped matmul with NumPy: a plain one for each group."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..errors import ByocError
from ..expr.sizes import Mode, Size
from ..gemm.evaluate import evaluate as evaluate_gemm
from ..gemm.evaluate import operand_rows
from ..gemm.spec import Matrix, Operand
from .spec import GroupedSpec


def _runs(spec: GroupedSpec, table: np.ndarray, groups: int, m: int) -> list[tuple[int, int, int]]:
    """Each group that has rows, with the first of them and their end."""
    if not groups:
        raise ByocError("there are rows, but no group for them")
    if spec.is_picked:
        if table.min() < 0 or table.max() >= groups:
            raise IndexError("a row's group is out of range")
        return [(group, row, row + 1) for row, group in enumerate(table.tolist())]
    edges = [0, *np.clip(table[:-1], 0, m).tolist(), m]
    if edges != sorted(edges):
        raise ByocError("the ends of a grouped matmul's groups must not decrease")
    return [(n, edges[n], edges[n + 1]) for n in np.flatnonzero(np.diff(edges)).tolist()]


def evaluate(spec: GroupedSpec, arrays: Sequence[np.ndarray], symbols: Sequence[int]) -> None:
    (output,), m = spec.outputs, spec.m.value(symbols)
    if m * (n := output.n.value(symbols)) == 0:
        return
    if spec.gather:
        stored, index = arrays[spec.a.tensor], arrays[spec.gather.index]
        if index.min() < 0 or index.max() >= len(stored):
            raise IndexError("take: an index is out of range for axis 0")
        arrays = [stored[index] if at == spec.a.tensor else x for at, x in enumerate(arrays)]
    by_row = {o: operand_rows(o, n, arrays, symbols) for o in output.operands if o.rows}

    def moved(matrix: Matrix, steps: int, stride: Size) -> Matrix:
        return replace(matrix, batch=(), start=(matrix.start or 0) + steps * stride.value(symbols))

    for group, first, last in _runs(spec, arrays[spec.table], spec.groups.value(symbols), m):
        own, count = list(arrays), Size(last - first)
        own[output.tensor] = arrays[output.tensor].reshape(m, n)[first:last]
        operands = list(output.operands)
        for number, operand in enumerate(operands):
            if operand in by_row:
                own.append(by_row[operand][first:last])
                rows = Mode(count, Size(own[-1].shape[1]))
                operands[number] = Operand(len(own) - 1, operand.by_column, (rows,))
        weights = tuple(moved(w, group, w.batch[0].stride) for w in output.weights)
        part = replace(output, weights=weights, operands=tuple(operands))
        a = moved(spec.a, first, spec.a.leading)
        evaluate_gemm(replace(spec, m=count, a=a, outputs=(part,)), own, symbols)
