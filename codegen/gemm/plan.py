"""Decides which kernel a GEMM region launches at which sizes."""

import functools
from collections.abc import Collection
from dataclasses import dataclass

from ..expr.sizes import ONE, Size
from ..family import Tuned
from ..problems import bucket_symbols, merged
from . import thin
from .cost import ranked_choices
from .kernels import Choice, hopper_can_run, tma_strides
from .spec import THIN_ROWS, GemmSpec

_BUCKET_LIMITS = (THIN_ROWS, 64, 256, 1024, 4096)
_LARGE = 16384
# For the symbols that do not choose the bucket.
_TYPICAL_BATCH, _TYPICAL_EXTENT = 4, 1024


@dataclass(frozen=True)
class Plan:
    """`size` picks among `choices` by their limits. `unaligned` takes what TMA turns down."""

    size: Size
    choices: tuple[tuple[int | None, Choice | thin.ThinChoice], ...]
    unaligned: Choice | None


def _deciding_size(spec: GemmSpec) -> Size:
    sizes = (spec.m, spec.outputs[0].n, spec.batch, spec.k)
    return next((size for size in sizes if size.symbols), spec.m)


def buckets(spec: GemmSpec, growing: Collection[int] = ()) -> list[tuple[int | None, list[int]]]:
    """The limits of the size that picks the kernel, and the symbol values that stand for each."""
    size = _deciding_size(spec)
    extents = {s for size in (spec.k, *(o.n for o in spec.outputs)) for s in size.symbols}
    count = len(spec.symbol_sources())
    typical = [_TYPICAL_EXTENT if s in extents else _TYPICAL_BATCH for s in range(count)]
    # A batch multiplies the work of a whole matrix, so it is large much sooner.
    scale = 16 if size == spec.batch and size not in (spec.m, spec.outputs[0].n) else 1
    limits = [limit // scale for limit in _BUCKET_LIMITS]
    return list(bucket_symbols(size, typical, limits, _LARGE // scale, growing))


def problems(spec: GemmSpec) -> dict[int | None, GemmSpec]:
    """By the limits of their buckets."""
    return {limit: spec.concrete(symbols) for limit, symbols in buckets(spec)}


@functools.lru_cache(maxsize=4096)
def _best(problem: GemmSpec, tma: bool) -> Choice:
    return ranked_choices(problem, tma)[0]


def plan(spec: GemmSpec, arch: str, tuned: Tuned | None = None, plain: bool = False) -> Plan:
    """Only a `plain` matmul, with no policies of another family's, has the kernel for few rows."""
    tma = hopper_can_run(spec, arch)
    found = problems(spec)

    def choose(limit: int | None, problem: GemmSpec) -> Choice | thin.ThinChoice:
        few = plain and spec.suits_thin and limit == (THIN_ROWS if spec.m.symbols else None)
        measured = tuned(problem) if tuned else None
        if isinstance(measured, thin.ThinChoice):
            if few and thin.is_valid(measured, spec, arch):
                return measured
        elif measured and not spec.norm:
            return measured
        if few and (spec.norm or not tma or thin.beats_wgmma(spec)):
            return thin.ranked_choices(spec, arch)[0]
        return _best(problem, tma)

    choices = merged((limit, choose(limit, problem)) for limit, problem in found.items())
    may_be_unaligned = tma and any(stride.factor % 16 for stride in tma_strides(spec))
    middle = list(found.values())[len(found) // 2]
    return Plan(_deciding_size(spec), choices, _best(middle, False) if may_be_unaligned else None)


def always(choice: Choice | thin.ThinChoice) -> Plan:
    return Plan(ONE, ((None, choice),), None)
