"""What the cost model needs to know of a launch: its waves, and the bytes that it moves."""

from typing import Any, NamedTuple

import numpy as np

from ..expr.dtypes import FP8
from ..expr.scalars import instruction_count
from .kernels import DEPTH_BYTES, Choice
from .spec import GemmSpec

SM_COUNT = 132
# Clusters stay within a GPC, so larger ones leave multiprocessors over.
_RESIDENT_BLOCKS = {1: 132, 2: 132, 3: 117, 4: 120, 6: 102, 8: 120}
_L2_BYTES = 24 << 20  # what stays in it while other data streams through


class Launches(NamedTuple):
    """Each field is an array with a value for each candidate. Amounts of memory are in KiB."""

    tile_m: Any
    tile_n: Any
    width: Any  # of all products
    teams: Any
    pingpong: Any
    swapped: Any
    fp8: Any
    exact: Any
    stages: Any
    fast_is_m: Any
    fast_is_long: Any
    cluster: Any
    lines: Any  # that a stage loads
    shared_lines: Any  # those that a multicast pair loads once
    depth: Any
    full_waves: Any
    last_blocks: Any
    last_split: Any
    received: Any  # of a split tile's sums
    inside: Any  # the share of the tiles that lies in the output
    moved: Any
    moved_again: Any
    instructions: Any
    full_operands: Any
    out_bytes: Any
    extra_stores: Any  # for 128 bytes of a row


def describe(problem: GemmSpec, choices: list[Choice]) -> Launches:
    kinds = problem.operand_kinds(problem.outputs[0])
    common = {
        "fp8": problem.a_dtype in FP8,
        "exact": problem.exact,
        "moved": problem.moved_bytes() / 1024,
        "instructions": instruction_count(problem.epilogue),
        "full_operands": sum(by_row and by_column for _, by_row, by_column in kinds),
        "out_bytes": problem.out_bytes,
    }
    rows = [Launches(**common, **_geometry(problem, choice)) for choice in choices]
    return Launches(*np.array(rows, float).T)


def _geometry(problem: GemmSpec, choice: Choice) -> dict[str, float]:
    kernel, m, batch = choice.kernel, problem.m.factor, problem.batch.factor
    n = sum(output.n.factor for output in problem.outputs) * problem.products
    line_bytes = problem.k.factor * problem.element_bytes
    width = kernel.tile_n * problem.products
    along_m, along_n = kernel.tile_counts(problem)
    along_m += along_m % 2 * (choice.multicast and choice.fast_is_m)
    along_n += along_n % 2 * (choice.multicast and not choice.fast_is_m)
    cluster = 2 if choice.multicast else choice.split
    blocks = _RESIDENT_BLOCKS[cluster]
    full_waves, rest = divmod(along_m * along_n * batch, blocks)
    split = choice.split if rest * cluster <= blocks else 1

    # Each band reads the whole of the slow side, and each wave its band if that has left L2.
    fast, fast_lines, slow_lines = (along_m, m, n) if choice.fast_is_m else (along_n, n, m)
    bands = -(-fast // choice.band)
    waves_per_band = along_m * along_n / bands / blocks
    again: float = (bands - 1) * max(slow_lines * line_bytes - _L2_BYTES, 0)
    again += max(waves_per_band - 1, 0) * max(fast_lines * line_bytes - bands * _L2_BYTES, 0)
    has_order = min(along_m, along_n) > 1
    return {
        "tile_m": kernel.tile_m,
        "tile_n": kernel.tile_n,
        "width": width,
        "teams": kernel.teams,
        "pingpong": kernel.schedule == "pingpong",
        "swapped": kernel.schedule == "swapped",
        "stages": choice.stages,
        "fast_is_m": has_order and choice.fast_is_m,
        "fast_is_long": has_order and fast_lines > slow_lines,
        "cluster": cluster,
        "lines": m / along_m + n / along_n,
        "shared_lines": (width if choice.fast_is_m else kernel.tile_m) * choice.multicast,
        "depth": -(-line_bytes // DEPTH_BYTES),
        "full_waves": full_waves,
        "last_blocks": rest * split,
        "last_split": split,
        "received": kernel.received_sum_bytes(problem, split) / 1024 * (rest > 0),
        "inside": m * n / (along_m * kernel.tile_m * along_n * width),
        "moved_again": again * batch / 1024,
        "extra_stores": 128 / (kernel.store_columns(problem) * problem.out_bytes or 128) - 1,
    }
