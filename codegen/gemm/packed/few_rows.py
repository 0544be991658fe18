"""How the kernel for few rows divides the weights among blocks and warps."""

from typing import NamedTuple

from ..launches import SM_COUNT
from . import weights
from .spec import PackedSpec

_STRIP_LINES, _RESIDENT_WARPS = 16, 16


class Blocking(NamedTuple):
    """A block takes `strips` of 16 lines, and starts their words for L2 `ahead` turns early."""

    tile_m: int
    strips: int
    warps: int
    resident: int
    ahead: int

    def tile_n(self, spec: PackedSpec) -> int:
        return _STRIP_LINES * self.strips // spec.gemm.products

    def tiles(self, spec: PackedSpec) -> int:
        return sum(-(-output.n.factor // self.tile_n(spec)) for output in spec.gemm.outputs)

    def has_whole_tiles(self, spec: PackedSpec) -> bool:
        return all(output.n.factor % self.tile_n(spec) == 0 for output in spec.gemm.outputs)

    def shared_bytes(self) -> int:
        return 4 * self.warps * self.tile_m * (_STRIP_LINES * self.strips + 4)


def blocking(spec: PackedSpec, tile_m: int, row_tiles: int) -> Blocking:
    """As many warps as leave all blocks resident at once, and each something to do."""
    blocks = -(-Blocking(tile_m, 2, 0, 0, 0).tiles(spec) * row_tiles // SM_COUNT)
    room = min(_RESIDENT_WARPS // blocks, spec.gemm.k.factor // (4 * weights.run_length(spec)))
    warps = next(count for count in (16, 8, 4) if count <= max(room, 4))
    return Blocking(tile_m, 2, warps, _RESIDENT_WARPS // warps, 3)
