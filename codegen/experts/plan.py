"""Chooses the tile of a grouped matmul, whose groups' sizes only the card will know."""

import functools
import math
from dataclasses import replace

import numpy as np

from ..expr.sizes import Size
from ..gemm import plan as gemm
from ..gemm.cost import estimates
from ..gemm.kernels import Choice, hopper_can_run, kernels_for
from ..gemm.packed import staged
from ..gemm.spec import GemmSpec
from .spec import GroupedSpec

# Sizes of groups, over their mean. A tile that fits only the mean would do badly on the others.
_SPREAD = (0.6, 0.9, 1.2, 1.5)


@functools.lru_cache(maxsize=1024)
def best_choice(
    problem: GemmSpec, tma: bool, is_picked: bool, gathers: bool = False, decodes: bool = False
) -> Choice:
    """By the GEMM's model, for a batch of the groups that can have rows."""
    rows = problem.m.factor
    filled = max(rows if is_picked else min(problem.weights[0].batch[0].extent.factor, rows), 1)
    sizes = [max(math.ceil(share * rows / filled), 1) for share in _SPREAD]
    # The model lets a short matrix load only its own rows, but here a tile loads all of its rows.
    kernels = [k for k in kernels_for(problem, tma) if not decodes or staged.suits(k, problem)]
    if gathers and tma:
        # cp.async is slower than the model's TMA, and wide tiles copy the rows less often.
        kernels = [k for k in kernels if 2 * k.tile_m <= k.tile_n * problem.products] or kernels
    tallest = max(2 * sizes[-1], min(kernel.tile_m for kernel in kernels))
    choices = [Choice(k, k.most_stages(problem)) for k in kernels if k.tile_m <= tallest]
    (output,) = problem.outputs
    weights = (
        replace(w, batch=(replace(w.batch[0], extent=Size(filled)),)) for w in output.weights
    )
    batch = replace(problem, batch=Size(filled), outputs=(replace(output, weights=tuple(weights)),))
    model = staged.estimates if decodes and tma else estimates
    times = sum(model(replace(batch, m=Size(size)).concrete(), choices) for size in sizes)
    return choices[int(np.argmin(times))]


def plan(spec: GroupedSpec, arch: str) -> gemm.Plan:
    tma = hopper_can_run(spec, arch)
    best = functools.partial(
        best_choice, tma=tma, is_picked=spec.is_picked, gathers=spec.gathers_rows
    )
    return gemm.plan(spec, arch, best)
