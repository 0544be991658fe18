// The operands of a grouped GEMM, for the multistage kernel.
#pragma once

#include "byoc/experts/gather.cuh"
#include "byoc/gemm/dense/multistage.cuh"

namespace byoc::multistage {

struct GroupedRows : Dense, OwnRows {};

// Both schedulers have waited for the kernel in front when they give a tile.
struct GatheredRows : Dense, Gather {
  template <class Params, class Panel>
  struct Left {
    const Gather& source;
    Loader<Panel::kLines, Panel::kLinesPerPass * Panel::kChunks> loader;

    BYOC_DEVICE Left(const Params& p, const Tile& tile)
        : source(p.source), loader(source, tile, threadIdx.x) {}

    BYOC_DEVICE void load(uint8_t* smem, int depth_tile) const {
      loader.load(source, smem, depth_tile);
    }
  };
};

}  // namespace byoc::multistage
