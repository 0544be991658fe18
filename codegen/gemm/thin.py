"""The kernel for a few rows: which specs it takes, and the ways to launch it."""

import itertools
from dataclasses import dataclass, replace

from ..gpu import HOPPER
from .kernels import DEPTH_BYTES, Kernel
from .launches import SM_COUNT
from .spec import THIN_ROWS, GemmSpec

SCHEDULE = "thin"
_LINES, _WARPS, _STAGES = (16, 32, 64), (4, 8, 16), range(2, 9)
# Half of a Hopper multiprocessor, which leaves the rest to the next kernel; or all of the smallest.
_HOPPER_SHARED_BYTES, _OTHER_SHARED_BYTES = 113 << 10, 99 << 10
_ENOUGH_IN_FLIGHT = 64 << 10


@dataclass(frozen=True)
class ThinChoice:
    """A kernel and its run-time settings; gemm/thin/launch.h says what they mean."""

    kernel: Kernel
    warps: int
    stages: int
    ahead: int = 64
    lead: int = 128
    rolling: bool = True
    chained: bool = False

    def __str__(self) -> str:
        tile = f"{SCHEDULE} {self.kernel.tile_m}x{self.kernel.tile_n}"
        return f"{tile}, {self.warps} warps, {self.stages} stages"

    def stage_bytes(self, spec: GemmSpec) -> int:
        rows = 0 if spec.norm else _most_rows(spec)
        return (self.kernel.tile_n * spec.products + rows) * DEPTH_BYTES

    def shared_bytes(self, spec: GemmSpec) -> int:
        return self.warps * self.stages * self.stage_bytes(spec) + spec.norm_bytes


def _most_rows(spec: GemmSpec) -> int:
    return THIN_ROWS if spec.m.symbols else spec.m.factor


def _fitting(spec: GemmSpec, arch: str) -> list[ThinChoice]:
    """Every launch that is right for the spec, at up to 16 rows if their number is open."""
    if not spec.suits_thin:
        return []
    tile_m = 8 if _most_rows(spec) <= 8 else 16
    room = _HOPPER_SHARED_BYTES if arch == HOPPER else _OTHER_SHARED_BYTES
    every = (
        ThinChoice(Kernel(SCHEDULE, tile_m, lines // spec.products), warps, stages)
        for lines, warps, stages in itertools.product(_LINES, _WARPS, _STAGES)
    )
    return [choice for choice in every if choice.shared_bytes(spec) <= room]


def is_valid(choice: ThinChoice, spec: GemmSpec, arch: str) -> bool:
    """Whether a choice from elsewhere, such as a tuning record, computes the spec."""
    amounts = (choice.warps, choice.stages, choice.ahead, choice.lead)
    return (
        all(type(amount) is int and 0 <= amount < 1 << 20 for amount in amounts)
        and all(isinstance(flag, bool) for flag in (choice.rolling, choice.chained))
        and ThinChoice(choice.kernel, choice.warps, choice.stages) in _fitting(spec, arch)
    )


def ranked_choices(spec: GemmSpec, arch: str) -> list[ThinChoice]:
    """One launch for each tile and number of warps, the most promising first."""
    deepest = {(choice.kernel, choice.warps): choice for choice in _fitting(spec, arch)}
    own_lines = sum(o.n.factor for o in spec.outputs) * spec.products / SM_COUNT
    # Rows that pass through the stages are read again for each tile, so many want wider ones.
    wanted = 16 if spec.norm or _most_rows(spec) <= 4 or own_lines <= 16 else 32

    def trimmed(choice: ThinChoice) -> ThinChoice:
        lines = choice.kernel.tile_n * spec.products
        rounds = -(-spec.k.factor * spec.element_bytes // (choice.warps * DEPTH_BYTES))
        enough = _ENOUGH_IN_FLIGHT // (choice.warps * lines * DEPTH_BYTES)
        useful = min(rounds * -int(-own_lines // lines), enough)
        return replace(choice, stages=max(min(choice.stages, useful), _STAGES[0]))

    def distance(choice: ThinChoice) -> tuple[int, int]:
        return abs(choice.kernel.tile_n * spec.products - wanted), abs(choice.warps - 8)

    return sorted(map(trimmed, deepest.values()), key=distance)
