"""How the kernel for few rows divides the weights among blocks and warps."""

from typing import NamedTuple

from ...expr.sizes import ONE
from ..launches import SM_COUNT
from . import weights
from .spec import PackedSpec

_STRIP_LINES, _MOST_STRIPS = 16, 4
_ROWS_AS_DEAR_AS_A_STRIP = 8  # each block reads all of the rows


class Blocking(NamedTuple):
    """A block takes `strips` of 16 lines, and `resident` of them fit a multiprocessor."""

    tile_m: int
    strips: int
    warps: int = 4
    resident: int = 1

    def tile_n(self, spec: PackedSpec) -> int:
        return _STRIP_LINES * self.strips // spec.gemm.products

    def tiles(self, spec: PackedSpec) -> int:
        return sum(-(-output.n.factor // self.tile_n(spec)) for output in spec.gemm.outputs)

    def has_whole_tiles(self, spec: PackedSpec) -> bool:
        return all(output.n.factor % self.tile_n(spec) == 0 for output in spec.gemm.outputs)

    def shared_bytes(self) -> int:
        return 4 * self.warps * self.tile_m * (_STRIP_LINES * self.strips + 4)


def blocking(spec: PackedSpec, tile_m: int, row_tiles: int) -> Blocking:
    """The least work for the busiest multiprocessor, with all of its blocks resident at once."""
    gemm = spec.gemm

    def blocks_each(strips: int) -> int:
        return -(-Blocking(tile_m, strips).tiles(spec) * row_tiles // SM_COUNT)

    if gemm.m == ONE and weights.has_longest_runs(spec):
        # One row is cheap to read again, and few strips leave registers for more warps.
        strips, most_warps = gemm.products, 32
    else:
        strips = min(
            range(gemm.products, _MOST_STRIPS + 1, gemm.products),
            key=lambda strips: blocks_each(strips) * (strips + tile_m / _ROWS_AS_DEAR_AS_A_STRIP),
        )
        most_warps = 8 if tile_m > 8 and strips > 2 else 16
    room = min(most_warps // blocks_each(strips), gemm.k.factor // (4 * weights.run_length(spec)))
    warps = next(count for count in (16, 8, 4) if count <= max(room, 4))
    return Blocking(tile_m, strips, warps, min(most_warps // warps, blocks_each(strips)))
