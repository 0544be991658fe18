// A tile multiplies all of its rows, and stores only those of its own group.
#pragma once

#include "byoc/experts/params.h"
#include "byoc/gemm/policies.cuh"

namespace byoc {

// The left operand has no batch, so a tile's `batch` is free to say which rows those are: their
// count, and the low bits of the first, which tell it from every other row of the tile.
struct OwnRows : OwnRowsParams {
  static constexpr uint32_t kPeriod = 512;

  BYOC_DEVICE static int as_batch(uint32_t start, uint32_t count) {
    return count * kPeriod + start % kPeriod;
  }

  // The first of them, and their end. The tile starts at `row`.
  BYOC_DEVICE static int first(uint32_t batch, int row) { return row + (batch - row) % kPeriod; }
  BYOC_DEVICE static int end(uint32_t batch, int row) { return first(batch, row) + batch / kPeriod; }

  BYOC_DEVICE Place place(uint32_t batch, int row) const {
    return {(row - batch) % kPeriod < batch / kPeriod ? row : -1, 0};
  }
  BYOC_DEVICE int depth_tiles(int) const { return depth; }
  BYOC_DEVICE int row_length() const { return columns; }
};

}  // namespace byoc
