"""How GEMMs are tuned: the cost model's best launches, against a kernel with no tensor cores."""

import json
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import astuple, replace
from typing import Any

from ..family import Tuning
from ..source import RegionCode
from ..tuning.trial import POISON, Contents, Random, Trial
from . import thin
from .cost import estimates, ranked_choices
from .emit import emit
from .kernels import REFERENCE, Choice, Kernel, hopper_can_run, is_valid
from .plan import always, problems
from .spec import GemmSpec

_KERNELS, _LAUNCHES_PER_KERNEL = 8, 4
BY_REFERENCE = always(Choice(REFERENCE, 0))


def shortlist(
    problem: GemmSpec, arch: str, kernels: int = _KERNELS, launches: int = _LAUNCHES_PER_KERNEL
) -> list[Choice]:
    """The cost model's best launches of its best kernels. Its first choice is always there."""
    counts: Counter = Counter()
    chosen: dict[Hashable, Choice] = {}
    ranked = ranked_choices(problem, hopper_can_run(problem, arch))
    for choice, estimate in zip(ranked, estimates(problem, ranked), strict=True):
        # A split that finds no tile to split changes nothing, and the model knows it.
        key = replace(choice, split=1), estimate
        has_room = choice.kernel in counts or len(counts) < kernels
        if key not in chosen and has_room and counts[choice.kernel] < launches:
            counts[choice.kernel] += 1
            chosen[key] = choice
    return list(chosen.values())


def exact_trial(tensors: int, weights: list[int], outputs: list[int], depth: int) -> Trial:
    """The sums are exact, so two kernels differ only in how the epilogue was contracted."""
    # A power of two, which keeps exact sums exact, and near 1.
    scale = 2.0 ** -min(depth.bit_length() // 2, 6)
    checked: dict[int, Contents] = {
        number: Random(scale if number in weights else 1.0, whole=True) for number in range(tensors)
    }
    return Trial(checked | dict.fromkeys(outputs, POISON), dict.fromkeys(weights, Random(scale)))


def _parsed(kind: type, text: str) -> Any:
    try:
        fields = json.loads(text)
        return kind(**{**fields, "kernel": Kernel(**fields["kernel"])})
    except (ValueError, TypeError, KeyError):
        return None


class GemmTuning(Tuning):
    def problems(self, spec: GemmSpec) -> Sequence[GemmSpec]:
        return list(problems(spec).values())

    def candidates(self, problem: GemmSpec, arch: str) -> list[Choice]:
        return shortlist(problem, arch)

    def reference(self, problem: GemmSpec, arch: str) -> RegionCode:
        return emit(problem, BY_REFERENCE, arch)

    def trial(self, problem: GemmSpec) -> Trial:
        weights = [weight.tensor for weight in problem.weights]
        outputs = [output.tensor for output in problem.outputs]
        return exact_trial(len(problem.tensors), weights, outputs, problem.k.factor)

    def stored(self, problem: GemmSpec, arch: str, text: str) -> Choice | None:
        """Not only today's shortlist, which changes with the cost model."""
        choice = _parsed(Choice, text)
        return choice if choice and is_valid(choice, problem, arch) else None

    def precedence(self, choice: Any) -> Any:
        return astuple(choice)


class MatmulTuning(GemmTuning):
    """Plain matmuls also have the kernel for a few rows."""

    def candidates(self, problem: GemmSpec, arch: str) -> list[Any]:
        return [*thin.ranked_choices(problem, arch), *shortlist(problem, arch)]

    def stored(self, problem: GemmSpec, arch: str, text: str) -> Any:
        choice = _parsed(thin.ThinChoice, text)
        if choice is None or choice.kernel.schedule != thin.SCHEDULE:
            return super().stored(problem, arch, text)
        return choice if thin.is_valid(choice, problem, arch) else None
