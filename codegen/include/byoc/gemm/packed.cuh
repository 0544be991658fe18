// A GEMM of few rows, whose weights are expressions of packed tensors.
//
// The weights go from a thread's registers straight to the tensor cores, so any layout will do.
// A block has some strips of 16 lines, and its warps share K.
#pragma once

#include "byoc/gemm/epilogue.cuh"
#include "byoc/gemm/packed/sums.cuh"

namespace byoc::packed {

// A lane's two lines of each strip. One past the end repeats the last, and reaches no result.
template <class Weight, int Count, bool AllInside>
struct Strips {
  int first;
  typename Weight::Raw raw[2 * Count];

  BYOC_DEVICE explicit Strips(int line) : first(line + threadIdx.x % 32 / 4) {}

  BYOC_DEVICE int line(int i) const {
    return AllInside ? first + 8 * i : min(first + 8 * i, Weight::kLines - 1);
  }

  BYOC_DEVICE void fetch(const Tensors& t, int run) {
#pragma unroll
    for (int i = 0; i < 2 * Count; ++i) raw[i] = Weight::fetch(t, line(i), run);
  }

  // Each strip's registers take its `next` run as soon as they are free.
  template <bool HasNext, class Sums>
  BYOC_DEVICE void add_to(Sums& sums, int first_strip, const Tensors& t, int run, bool inside,
                          int next) {
#pragma unroll
    for (int i = 0; i < 2 * Count; i += 2) {
      auto top = Weight::decode(t, line(i), run, raw[i]);
      auto bottom = Weight::decode(t, line(i + 1), run, raw[i + 1]);
      if constexpr (HasNext) {
        raw[i] = Weight::fetch(t, line(i), next), raw[i + 1] = Weight::fetch(t, line(i + 1), next);
      }
      if (!inside) top = bottom = {};
      sums.add(first_strip + i / 2, top, bottom);
    }
  }
};

template <class Config>
using WarpSums = StoredSums<Config::kTileM, Config::kStrips>;

template <class Config>
BYOC_DEVICE WarpSums<Config>* sums_of_warps() {
  extern __shared__ float stored_sums[];
  return reinterpret_cast<WarpSums<Config>*>(stored_sums);
}

// A gated pair has half of the strips each, with the same lines.
template <class Config, int Products, class First, class Second = First>
BYOC_DEVICE void sum_tile(const Params& p, int first_row, int line) {
  constexpr int kRuns = First::kRuns, kStride = 4 * Config::kWarps;
  constexpr int kEach = Config::kStrips / Products;
  auto own = [](int start) { return min(start + int(threadIdx.x % 4), kRuns - 1); };
  Sums<typename Config::Element, Config::kTileM, Config::kStrips, Config::kRun> sums;
  Strips<First, kEach, Config::kWholeTiles> first(line);
  Strips<Second, kEach, Config::kWholeTiles> second(line);
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  wait_for_earlier_kernels();
  auto add = [&](int start, auto has_next) {
    constexpr bool kHasNext = decltype(has_next)::value;
    const bool inside = kRuns % 4 == 0 || start + int(threadIdx.x % 4) < kRuns;
    const int run = own(start), next = own(start + kStride);
    sums.load(p, first_row, run, inside);
    first.template add_to<kHasNext>(sums, 0, p.packed, run, inside, next);
    if constexpr (Products == 2) {
      second.template add_to<kHasNext>(sums, kEach, p.packed, run, inside, next);
    }
  };
  if (int start = 4 * warp; start < kRuns) {
    first.fetch(p.packed, own(start));
    if constexpr (Products == 2) second.fetch(p.packed, own(start));
#pragma unroll 1
    for (; start + kStride < kRuns; start += kStride) add(start, std::true_type());
    add(start, std::false_type());
  }
  sums.store(sums_of_warps<Config>()[warp]);
}

// The weights are a gated pair, or one for each output.
template <class Config, class Epilogue, class First, class... Others>
BYOC_DEVICE Tile sum_own_tile(const Params& p, int first_row, int index) {
  constexpr int kTileN = 16 * Config::kStrips / Epilogue::kProducts;
  Tile tile{};
  tile.column = kTileN * index;
  if constexpr (Epilogue::kProducts == 2) {
    sum_tile<Config, 2, First, Others...>(p, first_row, tile.column);
  } else {
    if constexpr (sizeof...(Others) > 0) {
      if (const int rest = index - (First::kLines + kTileN - 1) / kTileN; rest >= 0) {
        return sum_own_tile<Config, Epilogue, Others...>(p, first_row, rest);
      }
    }
    tile.group = Config::kGroups - 1 - sizeof...(Others);
    sum_tile<Config, 1, First>(p, first_row, tile.column);
  }
  return tile;
}

// Adds up the warps' sums, and stores the rows ahead of `end`.
template <class Config, class Epilogue>
BYOC_DEVICE void finish_tile(const Params& p, const Operand* operands, const Tile& tile,
                             int first_row, int end) {
  constexpr int kProducts = Epilogue::kProducts, kTileN = 16 * Config::kStrips / kProducts;
  const WarpSums<Config>* sums = sums_of_warps<Config>();
  const int count = min(Config::kTileM, end - first_row) * kTileN;
  __syncthreads();
#pragma unroll 2
  for (int at = threadIdx.x; at < count; at += 32 * Config::kWarps) {
    const int row = at / kTileN, column = at % kTileN;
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
  // Neighbouring blocks take other rows of the same weights, and find those in L2.
  const int row_tiles = (p.m + kTileM - 1) / kTileM, first_row = blockIdx.x % row_tiles * kTileM;
  const Tile tile =
      sum_own_tile<Config, Epilogue, Weights...>(p, first_row, blockIdx.x / row_tiles);
  finish_tile<Config, Epilogue>(p, operands, tile, first_row, p.m);
}

}  // namespace byoc::packed

#define BYOC_PACKED(name, Config, Epilogue, ...)                                           \
  extern "C" __global__ void __launch_bounds__(32 * Config::kWarps, Config::kResident)     \
      name(const __grid_constant__ byoc::packed::Params params,                            \
           const __grid_constant__ byoc::OperandsOf<Epilogue, Config::kGroups> operands) { \
    byoc::packed::gemm<Config, Epilogue, __VA_ARGS__>(params, operands.at);                \
  }
