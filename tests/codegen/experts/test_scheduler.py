"""The grouped scheduler on the CPU: each element is stored once, by a tile of its own group."""

import ctypes
import subprocess

import numpy as np
import pytest

from byoc.codegen.toolchain import compilers
from tests.support import simulator

TILE_M, TILE_N, COLUMN_TILES = 8, 16, 3
SOURCE = f"""
int __shfl_up_sync(unsigned all, int value, int by) {{
  return __shfl_sync(all, value, max(int(threadIdx.x) - by, 0));
}}
#include "byoc/experts/scheduler.cuh"

// Adds 1000 and the tile's group to each place that it stores.
extern "C" __attribute__((visibility("default")))
int deal(int* ends, int groups, int rows, int* out) {{
  using namespace byoc;
  const Grouped s{{{{ends, groups, rows, Divisor::of({TILE_M}), Divisor::of({COLUMN_TILES})}}}};
  int count = 0;
  blockDim = {{32, 1, 1}};
  simulator::kernel = [&] {{
    for (int index = 0, tiles = count = s.count_tiles(); index < tiles; ++index) {{
      const Tile tile = s.locate<{TILE_M}, {TILE_N}, 1>(index);
      const int row = OwnRows().place(tile.batch, tile.row + threadIdx.x).row;
      if (threadIdx.x < {TILE_M} && row >= 0)
        out[row * {COLUMN_TILES} + tile.column / {TILE_N}] += 1000 + tile.weights;
    }}
  }};
  simulator::run_block(32);
  return count;
}}
"""


@pytest.fixture(scope="module")
def deal(tmp_path_factory):
    library = tmp_path_factory.mktemp("scheduler") / "deal.so"
    library.with_name("cuda.h").touch()
    flags = [
        f"-I{library.parent}",
        *simulator.FLAGS,
        "-shared",
        f"-I{compilers.INCLUDE_DIR}",
        "-o",
        library,
        "-xc++",
        "-",
    ]
    text = simulator.HEADER + SOURCE
    subprocess.run([compilers.find_cxx(), *flags], input=text, text=True, check=True)
    return ctypes.CDLL(str(library)).deal


@pytest.mark.parametrize(("rows", "groups"), [(1, 1), (5, 70), (8, 32), (150, 33), (600, 2)])
def test_each_row_meets_its_own_weights_once(deal, rows, groups):
    ends = np.sort(np.random.default_rng(rows).integers(-2, rows + 3, groups, "int32"))
    out = np.zeros((rows, COLUMN_TILES), "int32")
    tiles = deal(ends.ctypes, groups, rows, out.ctypes)
    wanted = np.searchsorted(ends, np.arange(rows), "right").clip(max=groups - 1)
    np.testing.assert_array_equal(out.T, [1000 + wanted] * COLUMN_TILES)
    assert tiles == COLUMN_TILES * sum(-(-np.bincount(wanted) // TILE_M))
