"""Computes a pointwise spec with NumPy. A value has an axis for each of the spec's."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..expr import scalars
from ..expr.dtypes import DTYPES
from ..expr.indices import Atom, Axis, Given, Index, Quotient
from ..expr.operators import OPERATORS
from .spec import REDUCTIONS, Access, PointwiseSpec, Program


def _start(step: scalars.Step) -> float:
    if step.op in ("sum", "prod"):
        return int(step.op == "prod")
    if DTYPES[step.dtype].computes_as == "float":
        return -np.inf if step.op == "max" else np.inf
    return getattr(np.iinfo(step.dtype), "min" if step.op == "max" else "max")


class _Evaluation:
    def __init__(
        self, program: Program, arrays: Sequence[np.ndarray], symbols: Sequence[int]
    ) -> None:
        self._program, self._symbols = program, symbols
        self._arrays = [array.reshape(-1) for array in arrays]
        self._axes = (*program.kept, *program.row)
        self.shape = tuple(axis.extent.value(symbols) for axis in self._axes)

    def _index(self, index: Index, givens: list[Any]) -> Any:
        def value(atom: Atom) -> Any:
            if isinstance(atom, Axis):
                later = len(self._axes) - 1 - atom.number
                return np.arange(self.shape[atom.number]).reshape(-1, *[1] * later)
            if isinstance(atom, Given):
                return givens[atom.number].astype(np.int64)
            inner = self._index(atom.index, givens)
            return (
                inner // atom.divisor.value(self._symbols) if isinstance(atom, Quotient) else inner
            )

        terms = (value(atom) * factor.value(self._symbols) for atom, factor in index.terms)
        return sum(terms, np.int64(index.offset.value(self._symbols)))

    def _inside(self, access: Access, givens: list[Any]) -> Any:
        places = (
            (self._index(g.index, givens), g.extent.value(self._symbols)) for g in access.guards
        )
        return functools.reduce(
            np.logical_and, ((at >= 0) & (at < n) for at, n in places), np.True_
        )

    def _view(self, access: Access) -> np.ndarray | None:
        """Of a plain access, which then needs no array of indices."""
        if access.guards or not all(isinstance(atom, Axis) for atom, _ in access.index.terms):
            return None
        flat, symbols = self._arrays[access.tensor or 0], self._symbols
        factors = dict(access.index.terms)
        shape = [
            n if axis in factors else 1 for axis, n in zip(self._axes, self.shape, strict=True)
        ]
        if 0 in shape:
            return np.empty(shape, flat.dtype)
        strides = [access.index.factor_of(a).value(symbols) * flat.itemsize for a in self._axes]
        offset = access.index.offset.value(symbols) * flat.itemsize
        # It refuses to reach outside the tensor.
        return np.ndarray(shape, flat.dtype, flat.view(np.uint8).data, offset, strides)

    def _load(self, access: Access, givens: list[Any]) -> Any:
        if (view := self._view(access)) is not None:
            return view
        flat = self._arrays[access.tensor or 0]
        at, inside = np.broadcast_arrays(
            self._index(access.index, givens), self._inside(access, givens)
        )
        values = np.zeros(at.shape, flat.dtype)
        values[inside] = flat[at[inside]]
        return values

    def _store(self, access: Access, value: Any, givens: list[Any]) -> None:
        if (view := self._view(access)) is not None:
            view[...] = value
        else:
            at, value = np.broadcast_arrays(self._index(access.index, givens), value)
            self._arrays[access.tensor or 0][at] = value

    def _reduce(self, step: scalars.Step, x: np.ndarray) -> Any:
        kept, rank = len(self._program.kept), len(self.shape)
        outer = x.reshape((1,) * (rank - x.ndim) + x.shape).shape[:kept]
        combine: Any = OPERATORS[REDUCTIONS[step.op]].numpy
        # In float64, since NumPy adds along an outer axis one term after the other.
        dtype = np.float64 if step.op == "sum" and x.dtype.kind == "f" else x.dtype
        rows = np.broadcast_to(x, outer + self.shape[kept:])
        axes = tuple(range(kept, rank))
        return combine.reduce(rows, axes, dtype, keepdims=True, initial=_start(step)).astype(
            x.dtype
        )

    def step(self, number: int, given: list[Any]) -> Any:
        step, steps = self._program.steps[number], self._program.steps
        if step.op == "load":
            return self._load(self._program.access(number), given)
        if step.op == "store":
            is_stored = given[0].dtype == DTYPES[step.dtype].numpy
            value = given[0] if is_stored else scalars.convert(given[0], step.dtype)
            return self._store(self._program.access(number), value, given)
        if step.op == "select" and given[1].dtype == given[2].dtype:
            return np.where(*given)
        args = [scalars.widened(x, steps[n].dtype) for x, n in zip(given, step.args, strict=True)]
        if step.op == "select":
            return np.where(*args)
        if step.op == "index":
            return self._index(self._program.access(number).index, args)
        if step.op == "inside":
            return self._inside(self._program.access(number), args)
        if step.op == "checked":
            if not args[1].all():
                raise IndexError(self._program.messages[int(step.value)])
            return args[0]
        return self._reduce(step, args[0]) if step.op in REDUCTIONS else scalars.result(step, args)


def _run(program: Program, arrays: Sequence[np.ndarray], symbols: Sequence[int]) -> None:
    evaluation = _Evaluation(program, arrays, symbols)
    if 0 in evaluation.shape[: len(program.kept)]:
        return
    last_use = {arg: number for number, step in enumerate(program.steps) for arg in step.args}
    values: dict[int, Any] = {}
    with np.errstate(all="ignore"):
        for number, step in enumerate(program.steps):
            values[number] = evaluation.step(number, [values[arg] for arg in step.args])
            for arg in {arg for arg in step.args if last_use[arg] == number}:
                del values[arg]


def evaluate(spec: PointwiseSpec, arrays: Sequence[np.ndarray], symbols: Sequence[int]) -> None:
    for program in spec.programs:
        _run(program, arrays, symbols)
