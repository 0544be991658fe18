// Operands that are matrices in memory, for the multistage kernel.
//
// A source's `Left` loads a tile's rows of A, and its `load_right` the tile's columns of one
// weight, both in the layout of `Panel` and with all threads. `Left` is made while the kernel in
// front may still run.
#pragma once

#include "byoc/gemm/policies.cuh"

namespace byoc::multistage {

struct Dense {
  template <class Params, class Panel>
  struct Left {
    const Params& p;
    int first;
    int64_t offset;

    BYOC_DEVICE Left(const Params& p, const Tile& tile)
        : p(p), first(tile.row), offset(p.a.batch(tile.batch)) {}

    BYOC_DEVICE void load(uint8_t* smem, int depth_tile) const {
      Panel::load(smem, p.a, offset, first, p.m, depth_tile, p.k);
    }
  };

  template <class Panel, class Params>
  BYOC_DEVICE static void load_right(const Params& p, uint8_t* smem, int weight, int64_t offset,
                                     int first, int columns, int depth_tile) {
    Panel::load(smem, p.b[weight], offset, first, columns, depth_tile, p.k);
  }
};

}  // namespace byoc::multistage
