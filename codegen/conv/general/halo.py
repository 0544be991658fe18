"""The halo kernel, for narrow groups on tensor cores: its tiles, and its source."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...cpp import constants
from ...expr.window import Sweep
from ...gemm.launches import SM_COUNT
from ...source import RegionCode
from .source import plain_code
from .spec import GeneralConvSpec, Geometry

CANDIDATES = 4  # that the tuner measures
_WIDEST_GROUP = 64
# Many small blocks hide each other's loads. A single line has no rows to share its halo among.
_MOST_PIXELS, _MOST_IN_A_LINE, _LEAST_PIXELS = 128, 256, 32
_MOST_WARPS, _MOST_SLICED_WARPS = 8, 4
_MOST_SUMS, _MOST_WIDE_SUMS = 64, 112  # of one lane, with one group
_MOST_UNROLLED_ROUNDS = 9  # as in conv/halo/kernel.cuh
_SHARED_BYTES = 48 << 10
_PIECE_BYTES = 16
_SHARED_REACH = 64  # dilations of a single line that stay within it have one kernel
# What the GEMM kernels take for 64 channels of a pixel's tap, in the units of `_block_cycles`: if
# TMA finds all of them, if not, and at least for each filter. Measured on an H200.
_FULL_LINE, _PART_LINE, _EACH_FILTER = 3.6, 6.6, 0.04


@dataclass(frozen=True)
class HaloTile:
    """One block's output pixels."""

    rows: int
    columns: int


def _span(axis: Sweep, outputs: int) -> int:
    return (outputs - 1) * axis.stride + axis.reach + 1


def _is_paired(shape: Geometry) -> bool:
    return shape.depth == shape.filters == 4 and shape.groups % 2 == 0


@functools.lru_cache(maxsize=1024)
def _spacing(shape: Geometry, depth: int, groups: int) -> tuple[float, int, int]:
    """The fewest turns in the banks that a load can take, its pitch, and its line modulo 8.

    Eight lanes load at once: four pieces each, of two neighbouring pixels.
    """
    _, y, x = shape.axes
    pieces = list(itertools.product(range(min(y.taps, 4)), range(min(x.taps, 8)), range(depth)))

    def turns(pitch: int, line: int) -> float:
        far = (1 << 20) + line
        at = [row * y.dilation * far + tap * x.dilation * pitch + n for row, tap, n in pieces]
        rounds = [at[first : first + 4] for first in range(0, len(at), 4)]
        loads = [{*own, *(place + x.stride * pitch for place in own)} for own in rounds]
        return sum(max(Counter(p % 8 for p in load).values()) for load in loads) / len(loads)

    pitches = range(groups * depth, groups * depth + min(groups * depth, 8))
    return min((turns(pitch, line), pitch, line) for pitch in pitches for line in range(8))


class _Block:
    """The constants of conv/halo/kernel.cuh. Channels count in pieces of 8."""

    def __init__(self, shape: Geometry, tile: HaloTile) -> None:
        z, y, x = shape.axes
        self.depth, self.filters = (max(n // 8, 1) for n in (shape.depth, shape.filters))
        self.staged = shape.groups > 1
        widths = (2, 3, 1) if shape.groups > 1 else (4, 3, 5, 2, 1)
        self.blocks = next(n for n in widths if self.filters % n == 0)
        per_group, groups = self.filters // self.blocks, shape.columns // (8 * self.filters)
        wanted = max(8 // self.depth, 4 // per_group, 1)
        self.groups = max(min(wanted, _MOST_WARPS // per_group, groups), 1)
        tiles = -(-tile.rows * tile.columns // 16)
        self.rounds = -(-shape.taps * self.depth // 4)
        # More sums let a weight meet more pixels, but leave room for only two blocks. That pays
        # where those have all their warps, and the longest unrolled sum.
        is_full = per_group == _MOST_SLICED_WARPS and self.blocks == 4
        is_wide = is_full and self.rounds == _MOST_UNROLLED_ROUNDS
        sums = _MOST_WIDE_SUMS if is_wide else _MOST_SUMS
        self.slices = 1 if shape.groups > 1 else -(-tiles // min(sums // 4 // self.blocks, 8))
        self.warps, self.slabs = self.groups * per_group * self.slices, -(-groups // self.groups)
        self.tiles = -(-tiles // self.slices)
        self.height, self.width = z.taps * _span(y, tile.rows), _span(x, tile.columns)
        self.turns, self.pitch, residue = _spacing(shape, self.depth, self.groups)
        is_line = shape.groups == self.height == 1 and x.taps > 1
        self.dilation = max(x.dilation, _SHARED_REACH // (x.taps - 1)) if is_line else x.dilation
        room = _span(replace(x, dilation=self.dilation), tile.columns) * self.pitch
        self.line = room + (residue - room) % 8

    @property
    def shared_bytes(self) -> int:
        rows = self.slices * self.tiles * 16 if self.staged else 1
        sums = rows * 2 * (self.groups * self.filters + 1)
        return max(self.height * self.line, sums) * _PIECE_BYTES

    @property
    def resident(self) -> int:
        """Blocks on a multiprocessor, as far as their registers decide."""
        registers = self.tiles * 4 * max(self.blocks, 2) + 12 * self.blocks + 56
        return max(min(512 // registers * 4 // self.warps, 16), 1)


def _even_parts(outputs: int, limit: int) -> set[int]:
    """The sizes that cut so many outputs into equal tiles."""
    return {-(-outputs // -(-outputs // most)) for most in range(1, limit + 1)}


def _tiles(shape: Geometry) -> Iterator[HaloTile]:
    *_, height, width = shape.typical_sizes()
    most = _MOST_IN_A_LINE if shape.groups == height == 1 else _MOST_PIXELS
    for rows in sorted(_even_parts(height, most)):
        for columns in sorted(_even_parts(width, most // rows)):
            block, pixels = _Block(shape, tile := HaloTile(rows, columns)), rows * columns
            # Far apart, the taps share too few pixels.
            is_dense = block.height * block.width <= max(shape.taps, 4) * pixels
            is_large = pixels >= min(_LEAST_PIXELS, height * width)
            warps = _MOST_SLICED_WARPS if block.slices > 1 else _MOST_WARPS
            fits = block.shared_bytes <= _SHARED_BYTES and block.warps <= warps
            if is_dense and is_large and fits:
                yield tile


def _block_cycles(block: _Block) -> float:
    """Those of shared memory and L1, which are the limit."""
    loads = 8 * block.rounds * (block.turns * block.tiles + block.blocks)
    each_warp = loads + 16 * block.tiles * block.blocks
    loaded = block.height * block.width * block.groups * block.depth / 2
    return block.warps * (each_warp + 40) + loaded


def _cycles(shape: Geometry, tile: HaloTile) -> float:
    block, (images, planes, height, width) = _Block(shape, tile), shape.typical_sizes()
    count = images * planes * -(-height // tile.rows) * -(-width // tile.columns) * block.slabs
    return -(-count // SM_COUNT) * _block_cycles(block)


@functools.lru_cache(maxsize=1024)
def ranked_tiles(shape: Geometry, element_bytes: int) -> list[HaloTile]:
    """The most promising first; none if the kernel cannot compute the convolution."""
    is_narrow = max(shape.depth, shape.filters * (shape.groups > 1)) <= _WIDEST_GROUP
    fits = is_narrow and shape.depth % 8 == shape.filters % 8 == 0
    if element_bytes != 2 or shape.transposed or not (shape.is_flat or shape.groups == 1):
        return []
    return sorted(
        _tiles(shape) if fits or _is_paired(shape) else (), key=lambda t: _cycles(shape, t)
    )


def beats_gemm(shape: Geometry, tma: bool, joined: int = 1) -> bool:
    """For one group. The GEMM kernels load a pixel again for each tap, or `joined` taps."""
    tile, depth = ranked_tiles(shape, 2)[0], shape.depth * joined
    block, lines = _Block(shape, tile), shape.taps // joined * -(-depth // 64)
    is_full = tma and (joined > 1 or depth % 64 == 0)
    each = max(_FULL_LINE if is_full else _PART_LINE, _EACH_FILTER * shape.filters)
    return shape.taps > 1 and _block_cycles(block) < tile.rows * tile.columns * lines * each


def emit(spec: GeneralConvSpec, tile: HaloTile, arch: str) -> RegionCode:
    shape = spec.geometry
    block = _Block(shape, tile)
    axes = *shape.axes[:2], replace(shape.axes[2], dilation=block.dilation)
    sides = zip("ZYX", (1, tile.rows, tile.columns), axes, strict=True)
    config = [
        *(f"using {name} = Side<{n}, {a.taps}, {a.stride}, {a.dilation}>;" for name, n, a in sides),
        constants("int", kDepth=8 * block.depth, kFilters=8 * block.filters, kGroups=block.groups),
        constants("int", kBlocks=block.blocks, kPitch=block.pitch, kLine=block.line),
        constants("int", kSlices=block.slices, kResident=block.resident),
        constants("bool", kPaired=_is_paired(shape), kStaged=block.staged),
    ]
    launch = [tile.rows, tile.columns, 8 * block.filters * block.groups, 32 * block.warps]
    return plain_code(spec, "halo", config, launch, arch)
