"""How convolutions are tuned: as GEMMs are, but on their own kernels and images."""

from collections.abc import Sequence
from typing import Any

from ..family import choice_to_json
from ..gemm.tuning import BY_REFERENCE, GemmTuning
from ..source import RegionCode
from . import narrow
from .emit import emit
from .general import halo
from .plan import kernels_arch, problems
from .spec import ConvSpec


class ConvTuning(GemmTuning):
    def problems(self, spec: Any) -> Sequence[ConvSpec]:
        return list(problems(spec).values())

    def candidates(self, problem: Any, arch: str) -> list[Any]:
        launches = super().candidates(problem.concrete(), kernels_arch(problem, arch))
        tiles = narrow.tiles(problem)[: halo.CANDIDATES]
        return [*tiles, *launches] if narrow.gains(problem, arch) else [*launches, *tiles]

    def reference(self, problem: Any, arch: str) -> RegionCode:
        return emit(problem, BY_REFERENCE, arch)

    def stored(self, problem: Any, arch: str, text: str) -> Any:
        launch = super().stored(problem.concrete(), kernels_arch(problem, arch), text)
        return launch or next((t for t in narrow.tiles(problem) if choice_to_json(t) == text), None)

    def precedence(self, choice: Any) -> Any:
        return (
            (1, choice.rows, choice.columns) if isinstance(choice, halo.HaloTile) else (0, choice)
        )
