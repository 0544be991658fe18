// Operands that are matrices in memory, for the Hopper kernel.
//
// A source's `left` gives what loads a tile's rows of A. `Right::of` places the tile's columns in
// one weight, and `right` gives what loads those. `left` and `Right` have `bytes()`: how many a
// load brings to the barrier. One thread calls the loaders'
//   load(smem, barrier, depth_tile, paired, rank)  `paired`: a halved operand goes to both blocks
//   prefetch(depth_tile, rank)                     to L2; the kernel in front may still run
//
// What TMA cannot load of A, three more warps copy by cp.async, if the source has a
//   Loader<TileM, Threads>(source, tile, thread)   with `load(source, smem, depth_tile)`
// A source that has `kDecoders` fills the stages itself; see decoded/hopper.cuh.
#pragma once

#include "byoc/gemm/hopper/load.cuh"

namespace byoc::hopper {

struct Dense {
  template <class T>
  BYOC_DEVICE static auto left(const typename T::Params& p, const CUtensorMap* map,
                               const CUtensorMap* edge, int first, int batch, bool halved) {
    return Panel<T::kTileM, T::kDepth, T::kAKMajor>::of(map, edge, first, p.m, batch, halved);
  }

  template <class T>
  using Right = Panel<T::kTileN, T::kDepth, T::kBKMajor>;

  template <class Params, class Panel>
  BYOC_DEVICE static Panel right(const Params&, const Panel& panel) {
    return panel;
  }
};

}  // namespace byoc::hopper
