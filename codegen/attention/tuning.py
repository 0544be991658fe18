"""How attention is tuned: its tiles and rings, against the kernel on mma.sync."""

from collections.abc import Sequence

from ..expr.dtypes import epsilon
from ..family import Tuning
from ..source import RegionCode
from ..tuning.trial import POISON, ZEROS, Bytes, Contents, Random, Trial
from .emit import emit
from .kernels import ampere_kernels
from .plan import Choice, always, candidates, problems
from .spec import AttentionSpec

# With flat weights, every result would be nearer to zero than the tolerance.
_SCORE_DEVIATION = 3.0
# Tiles of other widths round the weights at other scales, and a value may be 3.5.
_ROUNDINGS, _FP32_TOLERANCE = 8, 1e-4


class AttentionTuning(Tuning):
    def problems(self, spec: AttentionSpec) -> Sequence[AttentionSpec]:
        found = problems(spec).values()
        return [p for p in found if min(p.batch.factor, p.queries.factor, p.keys.factor) > 0]

    def candidates(self, problem: AttentionSpec, arch: str) -> list[Choice]:
        return candidates(problem, arch)

    def reference(self, problem: AttentionSpec, arch: str) -> RegionCode:
        return emit(problem, always(ampere_kernels(problem, arch)[0]), arch)

    def trial(self, problem: AttentionSpec) -> Trial:
        """Masks are random while checked. While timed they hide nothing, as in most real tiles."""
        scale = problem.scale * (problem.steps.scale if problem.steps else 1)
        deviation = scale * problem.late_scale * problem.depth**0.5
        queries = Random(min(_SCORE_DEVIATION / deviation, 1024))
        open_masks = {
            mask.view.tensor: Bytes(int(not mask.drops_on))
            if problem.dtype_of(mask.view) == "bool"
            else ZEROS
            for mask in problem.masks
        }
        # TF32 has fp16's precision.
        rounding = epsilon("float16" if problem.tf32 else problem.dtype)
        checked: dict[int, Contents] = {problem.q.tensor: queries, problem.out.tensor: POISON}
        return Trial(checked, open_masks, max(_ROUNDINGS * rounding, _FP32_TOLERANCE))
