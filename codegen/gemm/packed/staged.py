"""Many rows: the dense GEMM's kernels, with a source that decodes the weights into their stages."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from ..cost import Rates, hopper_microseconds, ranked_choices
from ..kernels import Choice, Kernel, choices_for, kernels_for
from ..launches import describe
from ..policies import Policies, Source
from ..spec import GemmSpec
from . import weights
from .spec import PackedSpec

_FOLDER = "byoc/gemm/decoded"
# Microseconds for 128 lines of a stage: their loads, and their arithmetic by one warp group.
_LOADING, _DECODING = 0.2, 0.6


def _decoders(kernel: Kernel, spec: GemmSpec) -> int:
    """The warp groups beside the consumers. Each must meet every round of the ring."""
    most = 1 if spec.exact else 2 if kernel.consumers == 2 else 3
    return min(most, (kernel.most_stages(spec) + 1) // 2)


@dataclass(frozen=True, kw_only=True)
class _Decoded(Source):
    rows: Source
    spec: PackedSpec

    def headers(self, name: str) -> list[str]:
        return [*self.rows.headers(name), *super().headers(name)]

    def host_type(self) -> str:
        return f"{super().host_type()}<{self.rows.host_type()}>"

    def device_type(self, kernel: Kernel) -> str:
        groups = [str(_decoders(kernel, self.spec.gemm))] if kernel.uses_tma else []
        arguments = [self.rows.device_type(kernel), *groups, weights.names(self.spec)]
        return f"{super().device_type(kernel)}<{', '.join(arguments)}>"

    def definitions(self) -> list[str]:
        return weights.definitions(self.spec)

    def threads(self, kernel: Kernel, spec: GemmSpec) -> int:
        groups = kernel.consumers + _decoders(kernel, spec)
        return 128 * groups if kernel.uses_tma else kernel.threads(spec)


def with_decoding(policies: Policies, spec: PackedSpec) -> Policies:
    source = _Decoded("Decoded", _FOLDER, "{packed}", rows=policies.source, spec=spec)
    return replace(policies, name=f"{policies.name}_decoded", source=source)


def suits(kernel: Kernel, spec: GemmSpec) -> bool:
    """Decoders need registers of the consumers, and write only the columns of an exact kernel."""
    if not kernel.uses_tma:
        return True
    width = kernel.tile_n * spec.products
    if spec.exact:
        return kernel.schedule != "swapped" and width == 64 and kernel.tile_m <= 128
    return kernel.schedule != "pingpong" and kernel.teams < 3 and width in (64, 128)


def estimates(problem: GemmSpec, choices: list[Choice]) -> np.ndarray:
    """A stage takes at least its decoding, and far fewer bytes come from memory."""
    launches = describe(problem, choices)
    groups = np.array([_decoders(choice.kernel, problem) for choice in choices])
    step = np.maximum(Rates().step, (_LOADING + _DECODING / groups) * launches.width / 128)
    lighter = launches._replace(moved=launches.moved / 4, moved_again=launches.moved_again / 4)
    return hopper_microseconds(lighter, Rates()._replace(step=step))


@functools.lru_cache(maxsize=1024)
def best_choice(problem: GemmSpec, tma: bool) -> Choice:
    if not tma:
        return ranked_choices(problem, tma)[0]
    kernels = (kernel for kernel in kernels_for(problem, tma) if suits(kernel, problem))
    choices = [choice for kernel in kernels for choice in choices_for(problem, kernel)]
    # Only TMA multicasts, and it does not load the weights.
    choices = [choice for choice in choices if not (choice.multicast and choice.fast_is_m)]
    return choices[int(np.argmin(estimates(problem, choices)))]
