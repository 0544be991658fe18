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

    int rows_[kPasses];
    uint32_t thread_;

   public:
    // By whole warps.
    BYOC_DEVICE Loader(const Gather& source, const Tile& tile, int thread) : thread_(thread) {
      const int first = source.first(tile.batch, tile.row), end = source.end(tile.batch, tile.row);
#pragma unroll
      for (int pass = 0; pass < kPasses; pass += 8) {
        // The eight threads of a line read the indices of eight passes at once.
        const int row = tile.row + (pass + thread % 8) * kLinesPerPass + thread / 8;
        const int own = row >= first && row < end ? source.checked(row) : -1;
#pragma unroll
        for (int i = 0; i < 8 && pass + i < kPasses; ++i)
          rows_[pass + i] = __shfl_sync(~0u, own, i, 8);
      }
    }

    // In the swizzle that TMA and the multistage kernel share.
    BYOC_DEVICE void load(const Gather& source, uint8_t* smem, int depth_tile) const {
      const int chunk = thread_ % 8;
      const uint32_t start = depth_tile * kDepthBytes + chunk * 16;
      const int bytes = start < source.row_bytes ? 16 : 0;
      const auto* from = static_cast<const uint8_t*>(source.data) + (bytes ? start : 0);
      const uint32_t to = cute::cast_smem_ptr_to_uint(smem);
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = rows_[pass];
        // The swizzle repeats after two passes, so two registers hold all addresses.
        const uint32_t line = pass % 2 * kLinesPerPass + thread_ / 8;
        const uint32_t own = to + line * kDepthBytes + (chunk ^ line % 8) * 16;
        // In C++, each row's product would be kept in two more registers.
        const void* at;
        asm("mad.wide.u32 %0, %1, %2, %3;"
            : "=l"(at)
            : "r"(row), "r"(source.row_bytes), "l"(from));
        if (row >= 0) copy_async(own + pass / 2 * 2 * kLinesPerPass * kDepthBytes, at, bytes);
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
