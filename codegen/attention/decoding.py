"""The kernel for few queries: which specs it serves, and its forms."""

from dataclasses import dataclass, replace

from ..expr.dtypes import DTYPES
from ..expr.sizes import ZERO, Size
from ..gpu import HOPPER
from .kernels import WARP_ROWS, round_up, shared_limit
from .spec import PART_DEPTH, AttentionSpec

_MOST_SPLITS = 16  # as in attention/decode/params.h
_STAGE_BYTES = 8 << 10
_FEW_KEYS = 64


def item_rows(spec: AttentionSpec) -> int:
    """Fewer rows need less shared memory, and up to 8 only half of the softmax."""
    rows = WARP_ROWS if spec.queries.symbols else spec.group * spec.queries.factor
    return next((count for count in (4, 8) if rows <= count), WARP_ROWS)


def mask_rows(spec: AttentionSpec) -> Size:
    """So many rows in a row show all that the masks hold for a group."""
    views = [mask.view for mask in spec.masks]
    if any(view.sharing_heads % spec.group for view in views):
        return Size(WARP_ROWS)
    return spec.queries if any(view.row_stride != ZERO for view in views) else Size(1)


def _pitch(spec: AttentionSpec, depth: int) -> int:
    return round_up(depth, 16) * DTYPES[spec.dtype].bytes + 16


@dataclass(frozen=True)
class DecodeKernel:
    """Each warp has a ring of `stages` tiles of `tile_n` keys.

    The rest are run-time arguments: a block's `warps` and a cluster's `splits`, where zero leaves
    them to the sizes, and how many tiles a warp prefetches while the kernel before still runs.
    """

    tile_n: int
    stages: int
    warps: int = 0
    splits: int = 0
    prefetched: int = 2

    def __str__(self) -> str:
        shares = f", {self.splits} blocks of {self.warps} warps" * bool(self.splits)
        return f"decode, {self.stages} stages of {self.tile_n} keys{shares}"

    def block_bytes(self, spec: AttentionSpec) -> int:
        """For Q and the merge. The kernel's source asserts that this is enough."""
        merge = item_rows(spec) * (spec.value_depth * 4 + _MOST_SPLITS * 8) + _MOST_SPLITS * 16
        return round_up(WARP_ROWS * _pitch(spec, spec.depth) + merge + 16, 128)

    def warp_bytes(self, spec: AttentionSpec) -> int:
        row = _pitch(spec, spec.depth) + _pitch(spec, spec.value_depth)
        return self.stages * self.tile_n * row


def _is_readable(spec: AttentionSpec) -> bool:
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
    if not (_is_readable(spec) and _gains(spec)):
        return []
    row = (spec.depth + spec.value_depth) * DTYPES[spec.dtype].bytes
    wide = 32 * row <= _STAGE_BYTES and not any(pages.size % 32 for pages in spec.pages or ())
    rings = [DecodeKernel(32 if wide else 16, stages) for stages in (2, 3, 1)]
    rings = [k for k in rings if k.block_bytes(spec) + k.warp_bytes(spec) <= shared_limit(arch)][:2]
    splits = (1, 2, 4, 8, _MOST_SPLITS) if arch == HOPPER else (1,)
    return rings + [replace(k, warps=w, splits=s) for k in rings for w in (4, 8) for s in splits]
