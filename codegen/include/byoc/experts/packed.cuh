// A grouped GEMM whose weights are decoded in registers. The groups' lines follow each other.
#pragma once

#include "byoc/experts/scheduler.cuh"
#include "byoc/gemm/packed.cuh"

namespace byoc::packed {

// There is a block for each tile that any sizes of the groups could need.
template <class Config, class Epilogue, class First, class Second = First, class Scheduler>
BYOC_DEVICE void grouped_gemm(const Params& p, const Operand* operands, const Scheduler& groups) {
  constexpr int kTileN = 16 * Config::kStrips / Epilogue::kProducts;
  if (!groups.has(blockIdx.x)) return;
  const Tile found = groups.template locate<Config::kTileM, kTileN, 1>(blockIdx.x);
  const int first_row = OwnRows::first(found.batch, found.row);
  const int line = found.weights * p.n[0] + found.column;
  sum_tile<Config, Epilogue::kProducts, First, Second>(p, first_row, line);
  Tile tile{};
  tile.column = found.column;
  finish_tile<Config, Epilogue>(p, operands, tile, first_row, OwnRows::end(found.batch, found.row));
}

}  // namespace byoc::packed

#define BYOC_PACKED_GROUPS(name, Scheduler, Config, Epilogue, ...)                          \
  extern "C" __global__ void __launch_bounds__(32 * Config::kWarps, Config::kResident)      \
      name(const __grid_constant__ byoc::packed::Params params,                             \
           const __grid_constant__ byoc::OperandsOf<Epilogue, 1> operands,                  \
           const __grid_constant__ Scheduler groups) {                                      \
    byoc::packed::grouped_gemm<Config, Epilogue, __VA_ARGS__>(params, operands.at, groups); \
  }
