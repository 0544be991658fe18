// One matrix's share of a tile, and the TMA boxes that bring it in.
#pragma once

#include <cute/arch/copy_sm90_tma.hpp>

#include "byoc/gemm/params.h"

namespace byoc::hopper {

// TMA fills lines outside a matrix several times more slowly than it loads them. So a panel at the
// edge loads only the lines that exist; what the others hold reaches no stored result.
template <int Extent, int Depth, bool KMajor>
struct Panel {
  const CUtensorMap* map;
  int first, lines, batch;
  bool halved;  // the boxes are half as tall, for a multicast pair to load one each

  // The box of `edge` is as tall as the last panel. A matrix of one short panel has that in `map`.
  BYOC_DEVICE static Panel of(const CUtensorMap* map, const CUtensorMap* edge, int first,
                              int extent, int batch, bool halved) {
    const int lines = min(max(extent - first, 0), Extent);
    const bool short_box = KMajor && lines < Extent;
    return {short_box && first > 0 ? edge : map, first, lines, batch, halved && !short_box};
  }

  // The boxes of a panel that is not K-major are square.
  BYOC_DEVICE int bytes() const {
    return (KMajor ? lines : (lines + Depth - 1) / Depth * Depth) * kDepthBytes;
  }

  template <class Copy>
  BYOC_DEVICE void for_boxes(int depth_tile, int half, Copy copy) const {
    if constexpr (KMajor) {
      if (lines)
        copy(half * Extent / 2 * kDepthBytes, depth_tile * Depth, first + half * Extent / 2);
    } else {
#pragma unroll
      for (int block = 0; block < Extent / Depth; ++block) {
        if (block * Depth >= lines) break;
        copy((block * Depth + half * Depth / 2) * 128, first + block * Depth,
             depth_tile * Depth + half * Depth / 2);
      }
    }
  }

  BYOC_DEVICE void load(uint8_t* smem, uint64_t* barrier, int depth_tile, bool paired,
                        int rank) const {
    constexpr auto hint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    auto alone = [&](int offset, int x, int y) {
      cute::SM90_TMA_LOAD_3D::copy(map, barrier, hint, smem + offset, x, y, batch);
    };
    if (halved && paired) {
      for_boxes(depth_tile, rank, [&](int offset, int x, int y) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, barrier, 0b11, hint, smem + offset, x, y,
                                               batch);
      });
    } else {
      for_boxes(depth_tile, 0, alone);
      if (halved) for_boxes(depth_tile, 1, alone);
    }
  }

  BYOC_DEVICE void prefetch(int depth_tile, int rank) const {
    for_boxes(depth_tile, halved ? rank : 0,
              [&](int, int x, int y) { cute::SM90_TMA_LOAD_3D::PREFETCH::copy(map, x, y, batch); });
  }
};

}  // namespace byoc::hopper
