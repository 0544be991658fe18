"""Decides which kernel computes a general convolution, by rule or by measurement."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ...family import Settings, Tuning
from ...gemm import plan as gemm
from ...gemm.tuning import BY_REFERENCE, exact_trial, shortlist
from ...gpu import HOPPER
from ...source import RegionCode
from ...spec import Spec
from ...tuning.trial import Trial
from . import direct, halo, phased
from .cost import best_launch
from .spec import GeneralConvSpec, Geometry

_WIDEST_DIRECT_GROUP = 16
_MOST_DIRECT_PRODUCTS = 64  # for an output of a convolution with one group
_WIDEST_HALO_GROUP, _MANY_TAPS = 32, 16
_DIRECT_CANDIDATES = 8


def is_direct(shape: Geometry, element_bytes: int) -> bool:
    """Whether tensor cores would mostly idle. It decides the filter's layout, so never the card."""
    if shape.groups == 1:
        along_a_line = shape.taps == shape.axes[2].taps > 1 and not shape.transposed
        return (
            along_a_line and shape.depth < 8 and shape.taps * shape.depth <= _MOST_DIRECT_PRODUCTS
        )
    is_narrow = shape.depth <= _WIDEST_DIRECT_GROUP or shape.filters < 8
    return is_narrow and direct.can_run(shape) and not halo.ranked_tiles(shape, element_bytes)


def _tiles(spec: GeneralConvSpec) -> Sequence[Any]:
    """Those of the direct or the halo kernel."""
    if spec.taps_first:
        return direct.ranked_tiles(spec.geometry, spec.element_bytes)[:_DIRECT_CANDIDATES]
    return halo.ranked_tiles(spec.geometry, spec.element_bytes)[: halo.CANDIDATES]


def _suits_gemm(spec: GeneralConvSpec, arch: str) -> bool:
    """Whether the GEMM kernels should do better than any of those."""
    shape = spec.geometry
    if spec.taps_first or not _tiles(spec):
        return not spec.taps_first
    has_tma = phased.kernels_arch(spec, arch) == HOPPER
    if shape.groups == 1:
        return not halo.beats_gemm(shape, has_tma)
    return has_tma and shape.depth > _WIDEST_HALO_GROUP and shape.taps < _MANY_TAPS


class GeneralTuning(Tuning):
    """Only static sizes are measured."""

    def problems(self, spec: Any) -> Sequence[Spec]:
        return [] if spec.symbol_sources() else super().problems(spec)

    def candidates(self, problem: Any, arch: str) -> list[Any]:
        tiles = _tiles(problem)
        if problem.taps_first:
            return list(tiles)
        plain, usable = phased.as_gemm(problem, arch).concrete(), phased.kernels_arch(problem, arch)
        best = best_launch(problem.geometry, usable == HOPPER, plain)
        if _suits_gemm(problem, arch):
            return list(dict.fromkeys([best, *shortlist(plain, usable), *tiles]))
        return list(dict.fromkeys([*tiles, best, *shortlist(plain, usable, 2, 2)]))

    def reference(self, problem: Any, arch: str) -> RegionCode | None:
        return None if problem.taps_first else phased.emit(problem, BY_REFERENCE, arch)

    def trial(self, problem: Any) -> Trial:
        depth = problem.geometry.taps * problem.geometry.depth
        return exact_trial(len(problem.tensors), [problem.filter], [problem.result], depth)


def emit(spec: GeneralConvSpec, settings: Settings) -> RegionCode:
    arch = settings.arch
    measured = map(settings.tuned, GeneralTuning().problems(spec)) if settings.tuned else ()
    choice = next(filter(None, measured), None) or (
        None if _suits_gemm(spec, arch) else _tiles(spec)[0]
    )
    if isinstance(choice, direct.DirectTile):
        return direct.emit(spec, choice, arch)
    if isinstance(choice, halo.HaloTile):
        return halo.emit(spec, choice, arch)
    if choice is not None:
        return phased.emit(spec, gemm.always(choice), arch)
    usable = phased.kernels_arch(spec, arch)
    best = partial(best_launch, spec.geometry, usable == HOPPER)
    return phased.emit(spec, gemm.plan(phased.as_gemm(spec, arch), usable, best), arch)
