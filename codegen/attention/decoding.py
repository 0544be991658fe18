"""The kernel for few queries: which specs it serves, and its forms."""

from dataclasses import dataclass, replace

from ..expr.dtypes import DTYPES
from ..expr.sizes import ZERO, Size
from ..gpu import HOPPER
from .kernels import round_up, shared_limit
from .spec import PART_DEPTH, WARP_ROWS, AttentionSpec

MOST_WARPS, _MOST_SPLITS = 8, 16  # as in attention/decode/params.h
_STAGE_BYTES = 8 << 10
_FEW_KEYS = 64


def mask_rows(spec: AttentionSpec) -> Size:
    """So many rows in a row show all that the masks hold for a group."""
    views = [part.view for part in (*spec.masks, spec.exemption) if part]
    if any(view.sharing_heads % spec.group for view in views):
        return Size(WARP_ROWS)
    return spec.queries if any(view.row_stride != ZERO for view in views) else Size(1)


def _key_bytes(spec: AttentionSpec) -> int:
    """In shared memory, with its value."""
    size = DTYPES[spec.dtype].bytes
    return round_up(spec.depth * size, 128) + round_up(spec.value_depth * size, 128)


@dataclass(frozen=True)
class DecodeKernel:
    """Each warp has a ring of `stages` tiles of `tile_n` keys.

    A block's `warps` and a cluster's `splits` are run-time arguments. At zero, the sizes decide.
    """

    tile_n: int
    stages: int
    warps: int = 0
    splits: int = 0

    def __str__(self) -> str:
        shares = f", {self.splits} blocks of {self.warps} warps" * bool(self.splits)
        return f"decode, {self.stages} stages of {self.tile_n} keys{shares}"

    def block_bytes(self, spec: AttentionSpec) -> int:
        """For Q and the merge. The kernel's source asserts that this is enough."""
        queries = WARP_ROWS * (round_up(spec.depth, 16) * DTYPES[spec.dtype].bytes + 16)
        merge = spec.item_rows * (spec.value_depth * 4 + _MOST_SPLITS * 8) + _MOST_SPLITS * 16
        return round_up(queries + merge + 16 + MOST_WARPS * self.stages * 8, 1024)

    def warp_bytes(self, spec: AttentionSpec) -> int:
        return self.stages * self.tile_n * _key_bytes(spec)


def is_readable(spec: AttentionSpec) -> bool:
    operands = ((spec.q, spec.depth), (spec.k, spec.depth), (spec.v, spec.value_depth))
    narrow = max(spec.depth, spec.value_depth) <= PART_DEPTH
    return narrow and not spec.packed and all(spec.is_aligned(*pair) for pair in operands)


def _gains(spec: AttentionSpec) -> bool:
    """A short sequence that attends to itself has no keys to split."""
    if spec.pages or spec.queries == Size(1):
        return True
    return spec.keys != spec.queries and (bool(spec.keys.symbols) or spec.keys.factor > _FEW_KEYS)


def decode_kernels(spec: AttentionSpec, arch: str) -> list[DecodeKernel]:
    """Those worth measuring where the queries are few, from the chosen one on; or none."""
    if not (is_readable(spec) and _gains(spec)):
        return []
    row = _key_bytes(spec)
    wide = 32 * row <= _STAGE_BYTES and not any(pages.size % 32 for pages in spec.pages or ())
    rings = [DecodeKernel(32 if wide else 16, stages) for stages in (2, 3, 1)]
    rings = [k for k in rings if k.block_bytes(spec) + k.warp_bytes(spec) <= shared_limit(arch)][:2]
    splits = (1, 2, 4, 8, _MOST_SPLITS) if arch == HOPPER else (1,)
    return rings + [replace(k, warps=w, splits=s) for k in rings for w in (4, 8) for s in splits]
