"""Computes a packed GEMM with NumPy: the weights by their programs, then the dense product."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...expr.dtypes import numpy_type
from ...pointwise.evaluate import evaluate as evaluate_pointwise
from ...pointwise.loops import Loops
from ...pointwise.spec import PointwiseSpec, Program
from ..evaluate import evaluate as evaluate_dense
from .spec import PackedSpec


def _refined(program: Program) -> Program:
    """With an axis for each quotient, most loads are views and need no array of indices."""
    loops = Loops(program.kept, (), program.accesses)
    loops.refine(loops.kept)
    loops.renumber()
    return replace(program, kept=tuple(loops.kept), accesses=tuple(loops.accesses))


def with_dense_weights(spec: PackedSpec, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The tensors of its `gemm`."""
    dense = (np.empty(tensor.sizes(), numpy_type(tensor.dtype)) for tensor in spec.dense)
    arrays, programs = [*arrays[: len(spec.tensors)], *dense], tuple(map(_refined, spec.decodes))
    evaluate_pointwise(PointwiseSpec(spec.gemm.tensors, 0, programs, ()), arrays, ())
    return arrays


def evaluate(spec: PackedSpec, arrays: Sequence[np.ndarray], symbols: Sequence[int]) -> None:
    evaluate_dense(spec.gemm, with_dense_weights(spec, arrays), symbols)
