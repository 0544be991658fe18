"""Ranks the GEMM kernels for a convolution in groups and phases."""

import functools
import math

from ...gemm.cost import Rates, hopper_microseconds, ranked_choices
from ...gemm.kernels import Choice
from ...gemm.launches import describe
from ...gemm.spec import GemmSpec
from .spec import Geometry

# Both are fitted to measurements on an H200.
_TILE_MICROSECONDS = 0.7  # to find a tile's phase, corner and rows, which no schedule hides
_GATHERED_LINE = 1.5  # in lines of a matrix


@functools.lru_cache(maxsize=1024)
def best_launch(shape: Geometry, tma: bool, problem: GemmSpec) -> Choice:
    """`problem` is the convolution as a GEMM, at one set of sizes."""
    choices = ranked_choices(problem, tma)
    if not tma:
        return choices[0]
    x = describe(problem, choices)
    # The patches overlap, so memory gives the image in their place.
    steps = 1 if shape.transposed else math.prod(min(a.stride, a.taps) for a in shape.axes)
    more = problem.m.factor * (steps * shape.groups * shape.depth - problem.k.factor)
    moved = x.moved + more * problem.element_bytes / 1024
    x = x._replace(lines=x.lines + (_GATHERED_LINE - 1) * x.tile_m, moved=moved, moved_again=0)
    waves = x.full_waves + (x.last_blocks > 0)
    return choices[(hopper_microseconds(x, Rates()) + _TILE_MICROSECONDS * waves).argmin()]
