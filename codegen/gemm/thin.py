"""The kernel for a few rows: which specs it takes, and the ways to launch it."""

import itertools
import math
from dataclasses import dataclass

from ..gpu import HOPPER
from .kernels import DEPTH_BYTES, Kernel
from .launches import SM_COUNT
from .spec import THIN_ROWS, GemmSpec

SCHEDULE = "thin"
_LINES, _STAGES = (16, 32), range(2, 5)
_WARPS, _ROUND_DEPTH = 8, 512
# Half of a Hopper multiprocessor, which leaves the rest to the next kernel; or all of the smallest.
_HOPPER_SHARED_BYTES, _OTHER_SHARED_BYTES = 113 << 10, 99 << 10
_ENOUGH_IN_FLIGHT = 64 << 10


@dataclass(frozen=True)
class ThinChoice:
    """A kernel, and the stages in each warp's ring."""

    kernel: Kernel
    stages: int

    def __str__(self) -> str:
        return f"{SCHEDULE} {self.kernel.tile_m}x{self.kernel.tile_n}, {self.stages} stages"

    def stage_bytes(self, spec: GemmSpec) -> int:
        rows = 0 if spec.norm else _most_rows(spec)
        return (self.kernel.tile_n * spec.products + rows) * DEPTH_BYTES

    def shared_bytes(self, spec: GemmSpec) -> int:
        return _WARPS * self.stages * self.stage_bytes(spec) + spec.norm_bytes


def _most_rows(spec: GemmSpec) -> int:
    return THIN_ROWS if spec.m.symbols else spec.m.factor


def _fitting(spec: GemmSpec, arch: str) -> list[ThinChoice]:
    """Every launch that is right for the spec, at up to 16 rows if their number is open."""
    if not spec.suits_thin:
        return []
    tile_m = 8 if _most_rows(spec) <= 8 else 16
    room = _HOPPER_SHARED_BYTES if arch == HOPPER else _OTHER_SHARED_BYTES
    every = (
        ThinChoice(Kernel(SCHEDULE, tile_m, lines // spec.products), stages)
        for lines, stages in itertools.product(_LINES, _STAGES)
    )
    return [choice for choice in every if choice.shared_bytes(spec) <= room]


def is_valid(choice: ThinChoice, spec: GemmSpec, arch: str) -> bool:
    """Whether a choice from elsewhere, such as a tuning record, computes the spec."""
    return type(choice.stages) is int and choice in _fitting(spec, arch)


def _lines(spec: GemmSpec) -> int:
    return sum(output.n.factor for output in spec.outputs) * spec.products


def _own_lines(spec: GemmSpec) -> float:
    """How many lines of the weights fall to one multiprocessor."""
    return _lines(spec) / SM_COUNT


def beats_wgmma(spec: GemmSpec) -> bool:
    """Whether it is the untuned choice on Hopper."""
    k = spec.k.factor
    # Few lines leave each block little in flight, for many rounds. WGMMA splits K over blocks.
    if k > 8 * _ROUND_DEPTH and _lines(spec) < 1024:
        return False
    # A block's warps meet after each tile, which costs too much for many shallow tiles of 16 rows.
    return k >= 2 * _ROUND_DEPTH or _own_lines(spec) <= 2 * _LINES[-1] or _most_rows(spec) <= 8


def ranked_choices(spec: GemmSpec, arch: str) -> list[ThinChoice]:
    """The launches worth measuring, the most promising first."""
    # One tile for each block is fastest, and wide tiles read the rows less often.
    wanted = _LINES[_own_lines(spec) > _LINES[0]]
    rounds = -(-spec.k.factor // _ROUND_DEPTH)

    def distance(choice: ThinChoice) -> tuple[bool, int]:
        lines = choice.kernel.tile_n * spec.products
        enough = _ENOUGH_IN_FLIGHT // (_WARPS * lines * DEPTH_BYTES)
        useful = min(rounds * math.ceil(_own_lines(spec) / lines), enough)
        return lines != wanted, abs(choice.stages - useful)

    return sorted(_fitting(spec, arch), key=distance)
