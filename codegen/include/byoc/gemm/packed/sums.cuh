// A warp's sums, for some strips of 16 lines of the weights.
//
// Lane l holds run l % 4 of lines l / 4 (`top`) and l / 4 + 8 (`bottom`). A product may take K in
// any order, so a run goes to the tensor cores as it lies. A lane past K is not `inside`.
#pragma once

#include "byoc/gemm/packed/words.cuh"
#include "byoc/sm80/half_mma.cuh"

namespace byoc::packed {

// In shared memory.
template <int TileM, int Strips>
using StoredSums = float[TileM][16 * Strips + 4];

// A row past the end repeats the last.
template <class Element, int Length>
BYOC_DEVICE Vector<Element, Length> run_of_row(const Params& p, int row, int run, bool inside) {
  const Element* from = static_cast<const Element*>(p.a) + min(row, p.m - 1) * p.a_leading;
  return inside ? Vector<Element, Length>::load(from + run * Length) : Vector<Element, Length>{};
}

template <class Element, int TileM, int Strips, int Length>
struct Sums {
  using Run = Vector<Element, Length>;
  using Pairs = Words<Length / 2>;
  float sums[Strips][TileM / 8][4] = {};
  Pairs x[TileM / 8];

  BYOC_DEVICE void load(const Params& p, int first_row, int run, bool inside) {
#pragma unroll
    for (int j = 0; j < TileM / 8; ++j) {
      const int row = first_row + 8 * j + threadIdx.x % 32 / 4;
      x[j] = bit_cast<Pairs>(run_of_row<Element, Length>(p, row, run, inside));
    }
  }

  BYOC_DEVICE void add(int strip, const Run& top, const Run& bottom) {
    const auto upper = bit_cast<Pairs>(top), lower = bit_cast<Pairs>(bottom);
#pragma unroll
    for (int at = 0; at < Length / 2; at += 2) {
#pragma unroll
      for (int j = 0; j < TileM / 8; ++j) {
        sm80::half_mma<Element>(sums[strip][j], upper.at + at, lower.at + at, x[j].at + at);
      }
    }
  }

  BYOC_DEVICE void store(StoredSums<TileM, Strips>& to) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < Strips * TileM / 2; ++i) {
      const int part = i % 4, strip = i / 4 % Strips, j = i / 4 / Strips;
      const int row = 8 * j + lane % 4 * 2 + part % 2, line = 16 * strip + part / 2 * 8 + lane / 4;
      to[row][line] = sums[strip][j][part];
    }
  }
};

// fp32 keeps its accuracy without tensor cores.
template <int TileM, int Strips, int Length>
struct Sums<float, TileM, Strips, Length> {
  using Run = Vector<float, Length>;
  static constexpr int kLines = 2 * Strips;
  float sums[TileM][kLines] = {};
  Run x[TileM];

  BYOC_DEVICE void load(const Params& p, int first_row, int run, bool inside) {
#pragma unroll
    for (int j = 0; j < TileM; ++j) x[j] = run_of_row<float, Length>(p, first_row + j, run, inside);
  }

  BYOC_DEVICE void add(int strip, const Run& top, const Run& bottom) {
#pragma unroll
    for (int i = 0; i < Length * TileM; ++i) {
      const int at = i / TileM, j = i % TileM;
      sums[j][2 * strip] += top[at] * x[j][at];
      sums[j][2 * strip + 1] += bottom[at] * x[j][at];
    }
  }

  BYOC_DEVICE void store(StoredSums<TileM, Strips>& to) const {
#pragma unroll
    for (int i = 0; i < kLines * TileM; ++i) {
      float sum = sums[i / kLines][i % kLines];
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      if (threadIdx.x % 4 == 0) to[i / kLines][i % kLines * 8 + threadIdx.x % 32 / 4] = sum;
    }
  }
};

}  // namespace byoc::packed
