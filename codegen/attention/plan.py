"""Decides which kernel an attention region launches at which sizes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..expr.sizes import Mode, Size
from ..family import Tuned
from ..gpu import HOPPER
from ..problems import FlatTensors, at_sizes, bucket_symbols, merged
from .decoding import DecodeKernel, decode_kernels
from .kernels import Kernel, choose, kernels_for
from .spec import FEW_QUERIES, AttentionSpec, View

Choice = Kernel | DecodeKernel

# The limits of the buckets, and the size that stands for all above them.
_LENGTHS, _HEADS = ((64, 512), 2048), ((32, 128), 512)
# For the symbols that do not choose the bucket.
_TYPICAL_BATCH, _TYPICAL_LENGTH = 4, 1024


@dataclass(frozen=True)
class Plan:
    """`size` picks among `kernels` by their limits."""

    size: Size
    kernels: tuple[tuple[int | None, Choice], ...]


def _deciding_size(spec: AttentionSpec) -> Size:
    return next((size for size in (spec.queries, spec.keys) if size.symbols), spec.batch)


def _problem(spec: AttentionSpec, symbols: Sequence[int]) -> AttentionSpec:
    spec, tensors = at_sizes(replace(spec, prologue=None), symbols), FlatTensors()

    def flat(view: View, rows: Size, columns: Size) -> View:
        # Of an offset, only its alignment matters.
        offset = sum(term.factor for term in view.offset) % 16
        modes = (*view.batch, Mode(rows, view.row_stride), Mode(columns, view.column_stride))
        tensor = tensors.add(spec.dtype_of(view), modes, offset + 1)
        return replace(view, tensor=tensor, offset=(Size(offset),) if offset else ())

    spec = spec.with_views(flat)
    return replace(spec, tensors=tuple(tensors), argument_count=len(tensors))


def _decoding(spec: AttentionSpec, arch: str) -> list[DecodeKernel]:
    """The kernels for few queries, if the spec never has more."""
    few = not spec.queries.symbols and spec.queries.factor <= FEW_QUERIES
    return decode_kernels(spec, arch) if few else []


def problems(spec: AttentionSpec) -> dict[int | None, AttentionSpec]:
    """By the limits of their buckets; none if a tensor's values decide how much work there is."""
    if spec.packed or spec.bounds or spec.pages or spec.value_rows:
        return {}
    # How to split the keys follows from the sizes, which no measurement at other ones tells.
    # Nor does the tuner give spare memory.
    if (spec.batch.symbols or spec.keys.symbols or spec.spare_bytes()) and _decoding(spec, HOPPER):
        return {}
    lengths = {*spec.queries.symbols, *spec.keys.symbols}
    count = len(spec.symbol_sources())
    typical = [_TYPICAL_LENGTH if s in lengths else _TYPICAL_BATCH for s in range(count)]
    buckets = bucket_symbols(_deciding_size(spec), typical, *(_LENGTHS if lengths else _HEADS))
    return {limit: _problem(spec, symbols) for limit, symbols in buckets}


def always(kernel: Choice) -> Plan:
    return Plan(Size(1), ((None, kernel),))


def candidates(spec: AttentionSpec, arch: str) -> list[Choice]:
    """Those worth measuring, from the chosen one on. Each is right at every size."""
    if not (decoding := _decoding(spec, arch)):
        return [*kernels_for(spec, arch)]
    return [*decoding] if spec.pages or spec.queries == Size(1) else [*decoding, choose(spec, arch)]


def plan(spec: AttentionSpec, arch: str, tuned: Tuned | None) -> Plan:
    offered = candidates(spec, arch)
    kernels: tuple[tuple[int | None, Choice], ...] = ((None, offered[0]),)
    if tuned and (found := problems(spec)):
        # A problem's strides may suit TMA where the spec's, at other sizes, do not.
        measured = ((limit, tuned(problem)) for limit, problem in found.items())
        kernels = merged((limit, k if k in offered else offered[0]) for limit, k in measured)
    if spec.queries.symbols and (decoding := decode_kernels(spec, arch)):
        kernels = ((FEW_QUERIES, decoding[0]), *kernels)
    return Plan(_deciding_size(spec), kernels)
