// The kernels of weights that are expressions of packed tensors.
//
// A weight is a generated struct of `kLines` lines, each `kRuns` runs along K. `fetch` loads a
// run's words, and `decode` makes its values of them. Any layout will do, so nothing passes through
// shared memory: a thread fetches its next runs while it decodes the present ones.
#pragma once

#include "byoc/gemm/epilogue.cuh"
#include "byoc/gemm/packed/sums.cuh"

namespace byoc::packed {

// A lane's two of 16 lines. One past the end repeats the last, and reaches no result.
template <class Weight>
struct Half {
  unsigned top, bottom;
  typename Weight::Raw of_top, of_bottom;

  BYOC_DEVICE explicit Half(int first)
      : top(min(first + int(threadIdx.x % 32 / 4), Weight::kLines - 1)),
        bottom(min(int(top) + 8, Weight::kLines - 1)) {}

  BYOC_DEVICE void fetch(const Params& p, int run) {
    of_top = Weight::fetch(p, top, run), of_bottom = Weight::fetch(p, bottom, run);
  }

  template <class Sums>
  BYOC_DEVICE void add_to(Sums& sums, int half, const Params& p, int run, bool inside) const {
    auto upper = Weight::decode(p, top, run, of_top);
    auto lower = Weight::decode(p, bottom, run, of_bottom);
    if (!inside) upper = lower = {};
    sums.add(half, upper, lower);
  }
};

// The halves are 32 columns of one product, or the same 16 of a gated pair. The warps share K.
template <class Config, class First, class Second>
BYOC_DEVICE void sum_tile(const Params& p, int first_row, int first_line, int second_line,
                          float (&to)[Config::kTileM][kPitch]) {
  constexpr int kRuns = First::kRuns, kStride = 4 * Config::kWarps;
  auto own = [](int start) { return min(start + int(threadIdx.x % 4), kRuns - 1); };
  Sums<typename Config::Element, Config::kTileM, Config::kRun> sums;
  Half<First> next_first(first_line);
  Half<Second> next_second(second_line);
  int start = 4 * __shfl_sync(~0u, threadIdx.x / 32, 0);
  wait_for_earlier_kernels();
  next_first.fetch(p, own(start)), next_second.fetch(p, own(start));
#pragma unroll 1
  for (; start < kRuns; start += kStride) {
    const bool inside = kRuns % 4 == 0 || start + int(threadIdx.x % 4) < kRuns;
    const auto first = next_first;
    const auto second = next_second;
    sums.load(p, first_row, own(start), inside);
    if (start + kStride < kRuns) {
      next_first.fetch(p, own(start + kStride)), next_second.fetch(p, own(start + kStride));
    }
    first.add_to(sums, 0, p, own(start), inside);
    second.add_to(sums, 1, p, own(start), inside);
  }
  sums.store(to);
}

// The weights are a gated pair, or one for each output.
template <class Config, class Epilogue, class First, class... Others>
BYOC_DEVICE Tile sum_own_tile(const Params& p, int first_row, int index,
                              float (&to)[Config::kTileM][kPitch]) {
  Tile tile{};
  if constexpr (Epilogue::kProducts == 2) {
    tile.column = 16 * index;
    sum_tile<Config, First, Others...>(p, first_row, tile.column, tile.column, to);
  } else {
    if constexpr (sizeof...(Others) > 0) {
      if (const int rest = index - (First::kLines + 31) / 32; rest >= 0) {
        return sum_own_tile<Config, Epilogue, Others...>(p, first_row, rest, to);
      }
    }
    tile.group = Config::kGroups - 1 - sizeof...(Others), tile.column = 32 * index;
    sum_tile<Config, First, First>(p, first_row, tile.column, tile.column + 16, to);
  }
  return tile;
}

// Adds up the warps' sums, and stores the rows ahead of `end`.
template <class Config, class Epilogue>
BYOC_DEVICE void finish_tile(const Params& p, const Operand* operands, const Tile& tile,
                             int first_row, int end,
                             const float (&sums)[Config::kWarps][Config::kTileM][kPitch]) {
  constexpr int kProducts = Epilogue::kProducts, kTileN = 32 / kProducts;
  __syncthreads();
  const int column = threadIdx.x % kTileN, rows = min(Config::kTileM, end - first_row);
#pragma unroll 1
  for (int row = threadIdx.x / kTileN; row < rows; row += 32 * Config::kWarps / kTileN) {
    float products[kProducts] = {};
#pragma unroll
    for (int i = 0; i < kProducts * Config::kWarps; ++i) {
      products[i % kProducts] += sums[i / kProducts][row][i % kProducts * kTileN + column];
    }
    finish_element<Epilogue>(p, operands, tile, first_row + row, tile.column + column, products);
  }
}

template <class Config, class Epilogue, class... Weights>
BYOC_DEVICE void gemm(const Params& p, const Operand* operands) {
  constexpr int kTileM = Config::kTileM;
  __shared__ float sums[Config::kWarps][kTileM][kPitch];
  // Neighbouring blocks take other rows of the same weights, and find those in L2.
  const int row_tiles = (p.m + kTileM - 1) / kTileM, first_row = blockIdx.x % row_tiles * kTileM;
  const Tile tile = sum_own_tile<Config, Epilogue, Weights...>(
      p, first_row, blockIdx.x / row_tiles, sums[threadIdx.x / 32]);
  finish_tile<Config, Epilogue>(p, operands, tile, first_row, p.m, sums);
}

// Writes the dense weights. A warp takes eight runs of 16 lines, so either may be contiguous.
template <class Weight, class... Others>
BYOC_DEVICE void expand(const Params& p, void* const* out, unsigned block) {
  constexpr int kAlong = (Weight::kRuns + kExpandRuns - 1) / kExpandRuns;
  constexpr int kBlocks = (Weight::kLines + kExpandLines - 1) / kExpandLines * kAlong;
  if constexpr (sizeof...(Others) > 0) {
    if (block >= kBlocks) return expand<Others...>(p, out + 1, block - kBlocks);
  }
  const int run = block % kAlong * kExpandRuns + threadIdx.x / 32 * 8 + threadIdx.x % 8;
  const int first = block / kAlong * kExpandLines + threadIdx.x % 32 / 8;
  auto line = [&](int i) { return min(first + 4 * i, Weight::kLines - 1); };
  wait_for_earlier_kernels();
  if (run >= Weight::kRuns) return;
  typename Weight::Raw raw[kExpandLines / 4];
#pragma unroll
  for (int i = 0; i < kExpandLines / 4; ++i) raw[i] = Weight::fetch(p, line(i), run);
#pragma unroll
  for (int i = 0; i < kExpandLines / 4; ++i) {
    auto* to = static_cast<typename Weight::Run*>(*out) + line(i) * Weight::kRuns + run;
    if (first + 4 * i < Weight::kLines) *to = Weight::decode(p, line(i), run, raw[i]);
  }
}

}  // namespace byoc::packed

#define BYOC_PACKED(name, Config, Epilogue, ...)                                           \
  extern "C" __global__ void __launch_bounds__(32 * Config::kWarps, 16 / Config::kWarps)   \
      name(const __grid_constant__ byoc::packed::Params params,                            \
           const __grid_constant__ byoc::OperandsOf<Epilogue, Config::kGroups> operands) { \
    byoc::packed::gemm<Config, Epilogue, __VA_ARGS__>(params, operands.at);                \
  }

#define BYOC_EXPAND(name, ...)                                               \
  extern "C" __global__ void __launch_bounds__(byoc::packed::kExpandThreads) \
      name(const __grid_constant__ byoc::packed::Params params) {            \
    byoc::packed::expand<__VA_ARGS__>(params, params.out, blockIdx.x);       \
  }
