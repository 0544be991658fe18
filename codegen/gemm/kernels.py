"""The kernels that can compute a GEMM spec, and the ways to launch each."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..expr.dtypes import FP8
from ..expr.sizes import Size
from ..gpu import HOPPER
from .spec import GemmSpec

DEPTH_BYTES = 128
HOPPER_SCHEDULES = ("single", "cooperative", "pingpong", "swapped")
_HOPPER_SHARED_BYTES = 227 * 1024
_SMALLEST_AMPERE_SHARED_BYTES = 99 * 1024
_MAX_STAGES = 16
_STORE_ROWS_PER_WARP = 2 * 16
_ENOUGH_STAGES = 4

# (M, N) of a tile. In a gated GEMM, N holds the gate's columns and the up projection's.
_HOPPER_TILES = {
    "cooperative": [
        *((128, n) for n in (32, 64, 96, 128, 144, 160, 192, 224, 256)),
        *((192, n) for n in (64, 96, 128, 160, 192)),
        *((256, n) for n in (64, 96, 128, 160, 192)),
    ],
    "pingpong": [(64, 64), (64, 128), (64, 256), *((128, n) for n in (64, 96, 128, 160, 192))],
    "single": [(64, n) for n in (32, 64, 96, 128, 192, 256)],
    "swapped": [(m, n) for m in (8, 16, 32, 64) for n in (64, 128)],
}
_MULTISTAGE_TILES = [(128, 128), (128, 64), (64, 64), (32, 64)]


@dataclass(frozen=True, order=True)
class Kernel:
    """What needs a compile. `schedule` is a Hopper one, `multistage`, `thin` or `reference`."""

    schedule: str
    tile_m: int
    tile_n: int

    @property
    def uses_tma(self) -> bool:
        return self.schedule in HOPPER_SCHEDULES

    @property
    def main_loop(self) -> str:
        return "hopper" if self.uses_tma else self.schedule

    @property
    def consumers(self) -> int:
        return 2 if self.schedule == "pingpong" else self.teams

    @property
    def teams(self) -> int:
        """The warp groups on one tile."""
        return 1 if self.schedule != "cooperative" else 3 if self.tile_m == 192 else 2

    @property
    def warps(self) -> tuple[int, int]:
        """How a multistage kernel's warps divide its tile."""
        return (2, 4) if self.tile_n >= 128 else (4, 2) if self.tile_m >= 128 else (2, 2)

    def wgmma_width(self, spec: GemmSpec) -> int:
        return self.tile_m if self.schedule == "swapped" else self.tile_n * spec.products

    def threads(self, spec: GemmSpec) -> int:
        if self.uses_tma:
            has_helpers = self.consumers > 1 or spec.exact or spec.gathers_rows
            return 128 * self.consumers + (128 if has_helpers else 32)
        return 1024 if self.schedule == "reference" else 32 * self.warps[0] * self.warps[1]

    def stage_bytes(self, spec: GemmSpec) -> int:
        if self.schedule == "reference":
            return 0
        low_parts = self.wgmma_width(spec) if self.uses_tma and spec.exact else 0
        return (self.tile_m + self.tile_n * spec.products + low_parts) * DEPTH_BYTES

    def other_shared_bytes(self, spec: GemmSpec) -> int:
        return self._shared_bytes_beside_stages(spec, self.store_columns(spec)) * self.uses_tma

    def _shared_bytes_beside_stages(self, spec: GemmSpec, store_columns: int) -> int:
        rows = 4 * self.consumers * _STORE_ROWS_PER_WARP
        barriers = (2 + spec.exact) * _MAX_STAGES + 1
        return rows * store_columns * spec.out_bytes + 8 * barriers

    def store_columns(self, spec: GemmSpec) -> int:
        """The width of one TMA store: the widest, unless a narrower one frees a needed stage."""
        if not self.uses_tma or self.schedule == "swapped":
            return 0
        widths = [w for w in (64, 32, 16) if self.tile_n % w == 0 and w * spec.out_bytes <= 128]
        room = _HOPPER_SHARED_BYTES - _ENOUGH_STAGES * self.stage_bytes(spec)
        fitting = (w for w in widths[:2] if self._shared_bytes_beside_stages(spec, w) <= room)
        return next(fitting, widths[0])

    def most_stages(self, spec: GemmSpec) -> int:
        if not self.uses_tma:
            return min(4, _SMALLEST_AMPERE_SHARED_BYTES // self.stage_bytes(spec))
        room = _HOPPER_SHARED_BYTES - self.other_shared_bytes(spec)
        return min(_MAX_STAGES, room // self.stage_bytes(spec))

    def received_sum_bytes(self, spec: GemmSpec, split: int) -> int:
        """What the other blocks of a split tile push into one block's ring of stages, at most."""
        warps = 4 * self.teams
        warp_bytes = 4 * self.tile_m * self.tile_n * spec.products // warps
        return -(-warps // split) * (split - 1) * warp_bytes

    def tile_counts(self, problem: GemmSpec) -> tuple[int, int]:
        """Along M and along N, for one matrix of the batch."""
        along_n = sum(-(-output.n.factor // self.tile_n) for output in problem.outputs)
        return -(-problem.m.factor // self.tile_m), along_n


REFERENCE = Kernel("reference", 32, 32)


@dataclass(frozen=True, order=True)
class Choice:
    """A kernel and its run-time settings; gemm/launch.h and gemm/banded/ say what they mean."""

    kernel: Kernel
    stages: int
    split: int = 1
    multicast: bool = False
    fast_is_m: bool = True
    band: int = 8
    overlap: bool = True

    def __str__(self) -> str:
        kernel = self.kernel
        words = [f"{kernel.schedule} {kernel.tile_m}x{kernel.tile_n}", f"{self.stages} stages"]
        words += [f"split {self.split}"] * (self.split > 1) + ["multicast"] * self.multicast
        return ", ".join([*words, f"bands of {self.band} along {'M' if self.fast_is_m else 'N'}"])


def tma_strides(spec: GemmSpec) -> list[Size]:
    """The strides in bytes that TMA needs to be multiples of 16."""
    element = Size(spec.element_bytes)
    matrices = (spec.a, *spec.weights)
    strides = [matrix.leading for matrix in matrices]
    strides += [mode.stride for matrix in matrices for mode in matrix.batch]
    return [stride * element for stride in strides]


def hopper_can_run(spec: GemmSpec, arch: str) -> bool:
    """Whether TMA and WGMMA take the spec, at least for some values of its symbols."""
    if arch != HOPPER:
        return False
    # WGMMA transposes 16-bit operands only, and exact kernels do it as they take numbers apart.
    transposes = spec.element_bytes == 2 or spec.exact
    if not transposes and not (spec.a.k_major and spec.weights[0].k_major):
        return False
    return all(stride.symbols or stride.factor % 16 == 0 for stride in tma_strides(spec))


def _suits_the_sums(spec: GemmSpec, kernel: Kernel) -> bool:
    """Sums that are added up outside the tensor cores need more registers, and no pingpong."""
    width = kernel.tile_n * spec.products
    if spec.exact:
        # Three sets of accumulators, and both parts of what each instruction has on its rows.
        sums = kernel.tile_m // kernel.teams * width // 128
        registers = 3 * sums + 64 * sums // kernel.wgmma_width(spec)
        return kernel.schedule != "pingpong" and kernel.teams < 3 and registers <= 176
    # FP8 needs a second set of accumulators, and two warp groups to hide their adding.
    registers = (kernel.tile_m // kernel.teams + 64) * width // 128
    most = 128 if kernel.teams == 3 else 192
    return spec.a_dtype not in FP8 or (kernel.schedule != "pingpong" and registers <= most)


def _hopper_kernels(spec: GemmSpec) -> Iterator[Kernel]:
    square = DEPTH_BYTES // spec.element_bytes  # the box of an operand that is not K-major
    for schedule, tiles in _HOPPER_TILES.items():
        for tile_m, width in tiles:
            tile_n = width // spec.products
            rows_step = 8 if spec.a.k_major else square
            columns_step = 16 if spec.weights[0].k_major else square
            if tile_m % rows_step or tile_n % (64 if schedule == "swapped" else columns_step):
                continue
            if _suits_the_sums(spec, kernel := Kernel(schedule, tile_m, tile_n)):
                yield kernel


def kernels_for(spec: GemmSpec, tma: bool) -> list[Kernel]:
    if tma:
        return list(_hopper_kernels(spec))
    # fp32 holds each fragment three times, which leaves no registers for the largest tile.
    tiles = _MULTISTAGE_TILES[1:] if spec.exact else _MULTISTAGE_TILES
    return [Kernel("multistage", tile_m, width // spec.products) for tile_m, width in tiles]


def choices_for(problem: GemmSpec, kernel: Kernel) -> Iterator[Choice]:
    """The launches worth a thought. Each is right at every size, not only at `problem`'s."""
    stages = kernel.most_stages(problem)
    along_m, along_n = kernel.tile_counts(problem)
    if not kernel.uses_tma:
        yield Choice(kernel, stages)
        return
    depth_tiles = -(-problem.k.factor * problem.element_bytes // DEPTH_BYTES)
    splits = [s for s in (1, 2, 3, 4, 6, 8) if s == 1 or 2 * s <= depth_tiles]
    splits = splits[:1] if kernel.schedule == "pingpong" else splits
    ring_bytes = stages * kernel.stage_bytes(problem)
    splits = [s for s in splits if kernel.received_sum_bytes(problem, s) <= ring_bytes]
    for fast_is_m, fast in ((True, along_m), (False, along_n)):
        band = _band(fast, kernel.tile_m if fast_is_m else kernel.tile_n * problem.products)
        for split in splits:
            if fast_is_m or min(along_m, along_n) > 1:
                yield Choice(kernel, stages, split, False, fast_is_m, band)
            if fast > 1 and split <= 2 and kernel.schedule != "swapped":
                yield Choice(kernel, stages, split, True, fast_is_m, band)


def is_valid(choice: Choice, problem: GemmSpec, arch: str) -> bool:
    """Whether a choice from elsewhere, such as a tuning record, computes the problem."""
    kernel = choice.kernel
    if kernel not in kernels_for(problem, hopper_can_run(problem, arch)):
        return False
    offered = {(c.stages, c.split, c.multicast) for c in choices_for(problem, kernel)}
    ordered = isinstance(choice.band, int) and 0 < choice.band < 1 << 20
    flags = all(isinstance(f, bool) for f in (choice.multicast, choice.fast_is_m, choice.overlap))
    return ordered and flags and (choice.stages, choice.split, choice.multicast) in offered


def _band(tiles: int, tile_extent: int) -> int:
    """About 2,048 rows or columns, which makes a wave of large tiles square."""
    bands = max(1, round(tiles * tile_extent / 2048))
    return -(-tiles // (2 * bands)) * 2
