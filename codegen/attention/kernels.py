"""The attention kernels for tiles of queries, and which of them a spec gets."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..expr.dtypes import DTYPES
from ..expr.sizes import ONE, ZERO
from ..gpu import HOPPER
from .spec import WARP_ROWS, AttentionSpec, View

_BARRIER_BYTES = 256
_HOPPER_SHARED_BYTES = 227 << 10
_AMPERE_SHARED_BYTES = 99 << 10  # the least among the cards that can run code for sm_80
_HOPPER_SMS = 132
_FEW_WAVES = 4


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def _is_wide(spec: AttentionSpec) -> bool:
    return max(spec.depth, spec.value_depth) > 128


def tile_alignment(spec: AttentionSpec, view: View) -> int:
    """Of a mask, or of an operand of the steps."""
    return spec.alignment(view, ONE if view.column_stride == ZERO else spec.keys)


@dataclass(frozen=True)
class Kernel:
    """Tiles are `tile_m` queries by `tile_n` keys. Only Hopper's kernel has stages."""

    hopper: bool
    tile_m: int
    tile_n: int
    query_stages: int = 1
    stages: int = 1

    def __str__(self) -> str:
        rings = f", {self.query_stages} stages of Q and {self.stages} of K and V" * self.hopper
        return f"{'hopper' if self.hopper else 'ampere'} {self.tile_m}x{self.tile_n}{rings}"

    @property
    def threads(self) -> int:
        producers = 0 if not self.hopper else 32 if self.tile_m == 64 else 128
        return self.tile_m // WARP_ROWS * 32 + producers

    def store_line(self, spec: AttentionSpec) -> int:
        """The bytes of a row that are stored at a time. Wide heads leave little room for them."""
        return 64 if _is_wide(spec) else 128

    def shared_bytes(self, spec: AttentionSpec) -> int:
        """The kernel's source asserts that this is enough."""
        size = DTYPES[spec.dtype].bytes
        key_row, value_row = (
            round_up(depth, 64) * size if self.hopper else round_up(depth, 16) * size + 16
            for depth in (spec.depth, spec.in_parts().value_depth)
        )
        per_warp = WARP_ROWS * (self.store_line(spec) + 16)
        for view in (*(mask.view for mask in spec.masks), *spec.step_operands):
            per_warp += self._tile_bytes(spec, view)
        return (
            self.query_stages * self.tile_m * key_row
            + self.stages * self.tile_n * (key_row + value_row)
            + self.tile_m // WARP_ROWS * per_warp
            + _BARRIER_BYTES * self.hopper
        )

    def _tile_bytes(self, spec: AttentionSpec, view: View) -> int:
        rows = 1 if view.row_stride == ZERO else WARP_ROWS
        keys = 0 if view.column_stride == ZERO else self.tile_n
        return rows * (keys * DTYPES[spec.dtype_of(view)].bytes + 16)


def suits_tma(spec: AttentionSpec) -> bool:
    operands = ((spec.q, spec.depth), (spec.k, spec.depth), (spec.v, spec.value_depth))
    return DTYPES[spec.dtype].bytes == 2 and all(spec.is_aligned(*pair) for pair in operands)


def _waves(spec: AttentionSpec, tile_m: int) -> int:
    items = spec.in_parts().batch.factor * math.ceil(spec.queries.factor / tile_m)
    return math.ceil(items / _HOPPER_SMS)


def _suits_four_groups(spec: AttentionSpec) -> bool:
    """They hide the softmax of small heads better, if all of them have the same work."""
    by_row = (mask.view for mask in spec.masks if mask.view.row_stride != ZERO)
    # A mask that differs by head is a bias. One that does not may hide whole tiles.
    even = spec.causal == "none" and all(view.batch and view.sharing_heads == 1 for view in by_row)
    plain = not (spec.band or spec.bounds or spec.packed or spec.steps or spec.sink)
    return even and plain and max(spec.depth, spec.value_depth) <= 64


def _hopper_tile_m(spec: AttentionSpec) -> int:
    """Each 64 queries are one warp group."""
    if not spec.queries.symbols and spec.queries.factor <= 64:
        return 64
    if spec.queries.symbols or spec.batch.symbols:
        return 128
    if _waves(spec, 64) == 1:
        return 64
    halves_waves = 2 * _waves(spec, 256) <= _waves(spec, 128)
    return 256 if _suits_four_groups(spec) and halves_waves else 128


def shared_limit(arch: str) -> int:
    return _HOPPER_SHARED_BYTES if arch == HOPPER else _AMPERE_SHARED_BYTES


def _fitting(spec: AttentionSpec, arch: str, kernels: Iterable[Kernel]) -> list[Kernel]:
    return [kernel for kernel in kernels if kernel.shared_bytes(spec) <= shared_limit(arch)]


def _hopper_kernels(spec: AttentionSpec, tile_m: int, few_keys: bool = False) -> Iterator[Kernel]:
    """The two deepest rings of each tile that leave room for the masks."""
    # Four groups, or the sums of a wide V, leave too few registers for the scores of 128 keys.
    short = few_keys or tile_m == 256 or spec.value_depth > 128
    widths = [128] * (not short) + [64] + [32] * (tile_m == 64 and spec.depth > 256)
    depths = [(2, 3), (2, 2), *[(1, 3)] * _is_wide(spec), (1, 2)]
    for tile_n in widths:
        yield from _fitting(spec, HOPPER, (Kernel(True, tile_m, tile_n, *s) for s in depths))[:2]


def ampere_kernels(spec: AttentionSpec, arch: str) -> list[Kernel]:
    depth = max(spec.depth, spec.value_depth)
    narrow = depth <= (64 if spec.dtype == "float32" else 128)
    tiles = itertools.product((64, 128), (64, 32) if narrow else (32,))
    small = (Kernel(False, *tile) for tile in ((64, 16), (32, 32), (32, 16), (16, 16)))
    return _fitting(spec, arch, (Kernel(False, *t) for t in tiles)) or _fitting(spec, arch, small)


def _has_many_tiny_heads(spec: AttentionSpec) -> bool:
    """Hopper's kernel would take them one after the other, with nothing to hide a head's waits."""
    sizes = spec.batch, spec.queries, spec.keys
    if any(size.symbols for size in sizes) or max(spec.depth, spec.value_depth) > 64:
        return False
    return max(spec.queries.factor, spec.keys.factor) <= 64 and _waves(spec, 64) > _FEW_WAVES


def _best_on_hopper(spec: AttentionSpec, arch: str) -> Kernel | None:
    """The most keys and the deepest rings that leave room for the masks."""
    few_keys = not spec.keys.symbols and spec.keys.factor <= 64
    tallest = _hopper_tile_m(spec) if arch == HOPPER and suits_tma(spec) else 0
    heights = (height for height in (256, 128, 64) if height <= tallest)
    found = (kernel for tile_m in heights for kernel in _hopper_kernels(spec, tile_m, few_keys))
    return next(found, None)


def choose(spec: AttentionSpec, arch: str) -> Kernel:
    best = None if _has_many_tiny_heads(spec) else _best_on_hopper(spec, arch)
    return best or ampere_kernels(spec, arch)[0]


def kernels_for(spec: AttentionSpec, arch: str) -> list[Kernel]:
    """Those worth measuring, from the chosen one on. Each is right at every size."""
    if (best := _best_on_hopper(spec, arch)) is None:
        return ampere_kernels(spec, arch)
    heights = (64, 128, 256) if _suits_four_groups(spec) else (64, 128)
    others = (kernel for tile_m in heights for kernel in _hopper_kernels(spec, tile_m))
    return list(dict.fromkeys([choose(spec, arch), best, *others]))
