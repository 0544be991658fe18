// Weights that are 16-bit matrices in memory, for the kernel for a few rows.
//
// A source of weights says how many bytes of a stage it takes, fills them, and makes mma.sync's
// fragments of them. A tile's lines are its columns of the first product, then of the second.
#pragma once

#include "byoc/gemm/policies.cuh"
#include "byoc/gemm/thin/stage.cuh"

namespace byoc::thin {

// For `x @ w.T`.
template <class Element, int TileN, int Products>
struct DenseWeights {
  static constexpr int kBytes = TileN * Products * kDepthBytes;

  // By the whole block: `length` elements of each line.
  BYOC_DEVICE static void prefetch(const Params& p, const Tile& tile, int columns, int depth,
                                   int length) {
    const int line = threadIdx.x % 32 * kWarps + threadIdx.x / 32;
    if (line >= TileN * Products || line % TileN >= columns) return;
    const int matrix = tile.group * Products + line / TileN;
    prefetch_to_l2(row(p, matrix, tile.column + line % TileN) + depth, length * sizeof(Element));
  }

  // The tile that `load` reads from now on.
  BYOC_DEVICE void turn_to(const Params& p, const Tile& tile, int columns) {
#pragma unroll
    for (int i = 0; i < Products; ++i) {
      const int matrix = tile.group * Products + i;
      copiers_[i] = {row(p, matrix, tile.column), p.b_leading[matrix], columns};
    }
  }

  // By one warp. Lines past the tile's columns keep what they held, which reaches no result.
  BYOC_DEVICE void load(const Params& p, uint8_t* stage, int depth) const {
#pragma unroll
    for (int i = 0; i < Products; ++i) copiers_[i].copy(stage + i * kBytes / Products, depth, p.k);
  }

  // Sixteen lines by two chunks.
  BYOC_DEVICE static void fragment(uint32_t (&to)[4], const uint8_t* stage, int line, int chunk) {
    const int lane = threadIdx.x % 32;
    load_matrices(to, stage + line * kDepthBytes + chunk_at(lane % 16, chunk + lane / 16));
  }

 private:
  BYOC_DEVICE static const Element* row(const Params& p, int matrix, int column) {
    return static_cast<const Element*>(p.b[matrix]) + column * p.b_leading[matrix];
  }

  LineCopier<Element, TileN> copiers_[Products];
};

}  // namespace byoc::thin
