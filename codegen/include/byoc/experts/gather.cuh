// The rows of a grouped GEMM that lie where an index says. Each is a multiple of 16 bytes long.
#pragma once

#include "byoc/experts/rows.cuh"
#include "byoc/sm80/copy.cuh"

namespace byoc {

struct Gather : OwnRows, GatherParams {
  // One thread's part in loading a tile: the same 16 bytes of the depth for each of a few rows.
  // The rows of other groups keep what the stage held, which reaches no stored result.
  template <int TileM, int Threads>
  class Loader {
    static constexpr int kLinesPerPass = Threads / 8;
    static constexpr int kPasses = (TileM + kLinesPerPass - 1) / kLinesPerPass;

    // The eight threads of a line share the rows of their passes, to save registers.
    int rows_[(kPasses + 7) / 8];
    uint32_t thread_;

   public:
    BYOC_DEVICE Loader(const Gather& source, const Tile& tile, int thread) : thread_(thread) {
      const int first = source.first(tile.batch, tile.row), end = source.end(tile.batch, tile.row);
#pragma unroll
      for (int i = 0; i < kPasses; i += 8) {
        const int row = tile.row + (i + thread % 8) * kLinesPerPass + thread / 8;
        rows_[i / 8] = row >= first && row < end ? source.checked(row) : -1;
      }
    }

    // By whole warps, in the swizzle that TMA and the multistage kernel share.
    BYOC_DEVICE void load(const Gather& source, uint8_t* smem, int depth_tile) const {
      const int chunk = thread_ % 8;
      const uint32_t start = depth_tile * kDepthBytes + chunk * 16;
      const int bytes = start < source.row_bytes ? 16 : 0;
      const auto* from = static_cast<const uint8_t*>(source.data) + (bytes ? start : 0);
      const uint32_t to = cute::cast_smem_ptr_to_uint(smem);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = __shfl_sync(~0u, rows_[pass / 8], pass % 8, 8);
        // The swizzle repeats after two passes, so two registers hold all addresses.
        const uint32_t line = pass % 2 * kLinesPerPass + thread_ / 8;
        const uint32_t own = to + line * kDepthBytes + (chunk ^ line % 8) * 16;
        if (row >= 0) {
          copy_async(own + pass / 2 * 2 * kLinesPerPass * kDepthBytes,
                     from + uint64_t(uint32_t(row)) * source.row_bytes, bytes);
        }
      }
    }
  };

 private:
  BYOC_DEVICE int checked(int row) const {
    const int64_t given =
        wide ? static_cast<const int64_t*>(index)[row] : static_cast<const int*>(index)[row];
    if (given < 0 || given >= stored_rows) __trap();
    return given;
  }
};

}  // namespace byoc
