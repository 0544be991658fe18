// The GEMM for up to 16 rows, whose time is that of reading the weights.
//
// A block takes narrow tiles at their whole depth, so a small matrix still covers the card. Its
// warps share K, each with a ring of stages of its own, and meet only to add up a tile. It takes
// under half of a multiprocessor, so the next kernel is resident there while this one ends.
#pragma once

#include "byoc/gemm/epilogue.cuh"
#include "byoc/gemm/thin/rows.cuh"
#include "byoc/gemm/thin/weights.cuh"
#include "byoc/sm80/half_mma.cuh"

namespace byoc::thin {

// Walks through the rounds of this block's tiles.
template <int Groups>
struct Cursor {
  const Params& p;
  int index, round = 0, columns;
  Tile tile{};

  BYOC_DEVICE explicit Cursor(const Params& p) : p(p), index(blockIdx.x) { locate(); }
  BYOC_DEVICE bool done() const { return index >= p.tiles; }
  BYOC_DEVICE int depth(int warp) const { return (round * kWarps + warp) * kStepDepth; }

  // Returns whether that was the end of a tile.
  BYOC_DEVICE bool advance(int rounds = 1) {
    if ((round += rounds) < p.rounds) return false;
    round = 0, index += gridDim.x;
    locate();
    return true;
  }

 private:
  BYOC_DEVICE void locate() {
    tile.group = 0;
#pragma unroll
    for (int i = 1; i < Groups; ++i) tile.group += index >= p.first_tile[i];
    tile.column = (index - p.first_tile[tile.group]) * p.columns;
    columns = min(p.columns, p.n[tile.group] - tile.column);
  }
};

// The weights are the instruction's rows, and the left operand's rows its columns.
template <class Config, int Lines, int Eighths, class Rows>
BYOC_DEVICE void multiply(float (&sums)[Lines][Eighths][4], const Params& p, const Rows& rows,
                          const uint8_t* stage, int depth) {
  using Weights = typename Config::Weights;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int chunk = 0; chunk < kStepDepth / kChunk; chunk += 4) {
    uint32_t x[Eighths][4];
#pragma unroll
    for (int j = 0; j < Eighths; ++j) {
      const int row = min(8 * j + lane % 8, p.m - 1);
      load_matrices(x[j], rows.chunk(stage + Weights::kBytes, row, depth, chunk + lane / 8));
    }
#pragma unroll
    for (int i = 0; i < 2 * Lines; ++i) {
      const int half = i / Lines * 2;
      uint32_t w[4];
      Weights::fragment(w, stage, i % Lines * 16, chunk + half);
      const uint32_t top[] = {w[0], w[2]}, bottom[] = {w[1], w[3]};
#pragma unroll
      for (int j = 0; j < Eighths; ++j) {
        sm80::half_mma<typename Config::Element>(sums[i % Lines][j], top, bottom, x[j] + half);
      }
    }
  }
}

template <class Config, class Epilogue>
BYOC_DEVICE void gemm(const Params& p, const Operand* operands) {
  using Weights = typename Config::Weights;
  using Reader = RowReader<Epilogue>;
  constexpr int kTileN = Config::kTileN, kProducts = Epilogue::kProducts;
  constexpr int kLines = kTileN * kProducts, kPitch = kLines + 4;
  static_assert(Config::kTileM * kPitch * sizeof(float) <= Weights::kBytes);
  extern __shared__ __align__(128) uint8_t memory[];
  // Behind a shuffle, ptxas keeps the address in a register, and knows a warp's branches as one.
  const uint32_t address = __shfl_sync(~0u, cute::cast_smem_ptr_to_uint(memory), 0);
  uint8_t* const shared = static_cast<uint8_t*>(__cvta_shared_to_generic(address));
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const int lane = threadIdx.x % 32;
  auto stage_of = [&](int slot, int of) { return shared + (slot * kWarps + of) * p.stage_bytes; };
  const typename Config::Rows rows(p, stage_of(p.stages, 0));
  Cursor<Config::kGroups> loaded(p), current(p);
  Weights weights;
  weights.turn_to(p, loaded.tile, loaded.columns);

  auto load = [&](int slot) {
    if (loaded.done()) return;
    if (const int depth = loaded.depth(warp); depth < p.k) {
      rows.load(stage_of(slot, warp) + Weights::kBytes, depth);
      weights.load(p, stage_of(slot, warp), depth);
    }
    if (loaded.advance()) weights.turn_to(p, loaded.tile, loaded.columns);
  };

  int until_release = ((p.tiles - 1 - blockIdx.x) / gridDim.x + 1) * p.rounds - p.lead;
  rows.prefetch();
  // An earlier kernel may still be writing the weights, so they come no further than L2.
  Cursor<Config::kGroups> prefetched(p);
  for (int rounds = p.ahead; rounds > 0 && !prefetched.done();) {
    const int taken = min(rounds, p.rounds - prefetched.round), depth = prefetched.depth(0);
    Weights::prefetch(p, prefetched.tile, prefetched.columns, depth,
                      min(taken * kWarps * kStepDepth, p.k - depth));
    prefetched.advance(taken);
    rounds -= taken;
  }
  wait_for_earlier_kernels(until_release <= 0);
  rows.begin();
#pragma unroll 1
  for (int slot = 0; slot < p.stages; ++slot) {
    load(slot);
    commit_copies();
  }
  rows.finish();

  for (int slot = 0; !current.done();) {
    const Tile tile = current.tile;
    const int column = threadIdx.x % kTileN;
    const int first_row = column < current.columns ? threadIdx.x / kTileN : p.m;
    // The operands of this thread's first result arrive while the tile is summed.
    const Reader reader(p, operands, tile, first_row, tile.column + column);
    const auto values = reader.template read<1>(0);

    float sums[kLines / 16][Config::kTileM / 8][4] = {};
    auto refill = [&] {
      load(slot);
      commit_copies();
      if (--until_release == 0) let_next_kernel_start();
      if (++slot == p.stages) slot = 0;
      current.advance();
    };
#pragma unroll 1
    while (true) {
      wait_for_all_but(p.stages - 1);
      __syncwarp();
      if (const int depth = current.depth(warp); depth < p.k) {
        multiply<Config>(sums, p, rows, stage_of(slot, warp), depth);
      }
      __syncwarp();
      if (current.round == p.rounds - 1) break;
      refill();
    }

    // Each warp leaves its sums in the stage that it has just used up.
    auto sums_of = [&](int warp) { return reinterpret_cast<float*>(stage_of(slot, warp)); };
#pragma unroll
    for (int i = 0; i < kLines * Config::kTileM / 32; ++i) {
      const int part = i % 4, j = i / 4 % (Config::kTileM / 8), block = i / (Config::kTileM / 2);
      const int line = 16 * block + part / 2 * 8 + lane / 4;
      sums_of(warp)[(8 * j + lane % 4 * 2 + part % 2) * kPitch + line] = sums[block][j][part];
    }
    __syncthreads();
    float products[kProducts];
    auto add_up = [&](int row) {
#pragma unroll
      for (int i = 0; i < kProducts; ++i) {
        products[i] = 0;
#pragma unroll
        for (int of = 0; of < kWarps; ++of) {
          products[i] += sums_of(of)[row * kPitch + i * kTileN + column];
        }
      }
    };
    if (first_row < p.m) {
      using Out = typename Epilogue::Out;
      add_up(first_row);
      output_row<Out>(p, tile, first_row)[tile.column + column] =
          static_cast<Out>(Reader::apply(products, values, 0));
    }
#pragma unroll 1
    for (int row = first_row; (row += kThreads / kTileN) < p.m;) {
      add_up(row);
      finish_element<Epilogue>(p, operands, tile, row, tile.column + column, products);
    }
    if (current.index + gridDim.x >= p.tiles) return;
    __syncthreads();
    refill();
  }
}

}  // namespace byoc::thin

#define BYOC_THIN_GEMM(name, Config, Epilogue)                                             \
  extern "C" __global__ void __launch_bounds__(byoc::thin::kThreads, 2)                    \
      name(const __grid_constant__ byoc::thin::Params params,                              \
           const __grid_constant__ byoc::OperandsOf<Epilogue, Config::kGroups> operands) { \
    byoc::thin::gemm<Config, Epilogue>(params, operands.at);                               \
  }
