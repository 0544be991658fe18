// A warp's sums, for two halves of 16 lines of the weights.
//
// Lane l holds run l % 4 of lines l / 4 (`top`) and l / 4 + 8 (`bottom`). A product may take K in
// any order, so a run goes to the tensor cores as it lies. A lane past K is not `inside`.
#pragma once

#include "byoc/gemm/packed/params.h"
#include "byoc/gemm/packed/words.cuh"
#include "byoc/sm80/half_mma.cuh"

namespace byoc::packed {

constexpr int kPitch = 36;  // of a row of sums in shared memory

// A row past the end repeats the last.
template <class Element, int Length>
BYOC_DEVICE Vector<Element, Length> run_of_row(const Params& p, int row, int run, bool inside) {
  const Element* from = static_cast<const Element*>(p.a) + min(row, p.m - 1) * p.a_leading;
  return inside ? Vector<Element, Length>::load(from + run * Length) : Vector<Element, Length>{};
}

template <class Element, int TileM, int Length>
struct Sums {
  using Run = Vector<Element, Length>;
  using Pairs = Words<Length / 2>;
  float sums[2][TileM / 8][4] = {};
  Pairs x[TileM / 8];

  BYOC_DEVICE void load(const Params& p, int first_row, int run, bool inside) {
#pragma unroll
    for (int j = 0; j < TileM / 8; ++j) {
      const int row = first_row + 8 * j + threadIdx.x % 32 / 4;
      x[j] = bit_cast<Pairs>(run_of_row<Element, Length>(p, row, run, inside));
    }
  }

  BYOC_DEVICE void add(int half, const Run& top, const Run& bottom) {
    const auto upper = bit_cast<Pairs>(top), lower = bit_cast<Pairs>(bottom);
#pragma unroll
    for (int at = 0; at < Length / 2; at += 2) {
#pragma unroll
      for (int j = 0; j < TileM / 8; ++j) {
        sm80::half_mma<Element>(sums[half][j], upper.at + at, lower.at + at, x[j].at + at);
      }
    }
  }

  BYOC_DEVICE void store(float (&to)[TileM][kPitch]) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < TileM; ++i) {
      const int part = i % 4, half = i / 4 % 2, j = i / 8;
      const int row = 8 * j + lane % 4 * 2 + part % 2, line = 16 * half + part / 2 * 8 + lane / 4;
      to[row][line] = sums[half][j][part];
    }
  }
};

// fp32 keeps its accuracy without tensor cores.
template <int TileM, int Length>
struct Sums<float, TileM, Length> {
  using Run = Vector<float, Length>;
  float sums[TileM][4] = {};
  Run x[TileM];

  BYOC_DEVICE void load(const Params& p, int first_row, int run, bool inside) {
#pragma unroll
    for (int j = 0; j < TileM; ++j) x[j] = run_of_row<float, Length>(p, first_row + j, run, inside);
  }

  BYOC_DEVICE void add(int half, const Run& top, const Run& bottom) {
#pragma unroll
    for (int i = 0; i < Length * TileM; ++i) {
      const int at = i / TileM, j = i % TileM;
      sums[j][2 * half] += top[at] * x[j][at];
      sums[j][2 * half + 1] += bottom[at] * x[j][at];
    }
  }

  BYOC_DEVICE void store(float (&to)[TileM][kPitch]) const {
#pragma unroll
    for (int i = 0; i < 4 * TileM; ++i) {
      float sum = sums[i / 4][i % 4];
      sum += __shfl_xor_sync(~0u, sum, 1);
      sum += __shfl_xor_sync(~0u, sum, 2);
      if (threadIdx.x % 4 == 0) to[i / 4][i % 4 * 8 + threadIdx.x % 32 / 4] = sum;
    }
  }
};

}  // namespace byoc::packed
