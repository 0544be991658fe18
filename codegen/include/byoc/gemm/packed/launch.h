// The host side of the kernel for few rows and packed weights.
#pragma once

#include "byoc/gemm/packed/params.h"
#include "byoc/gemm/problem.h"
#include "byoc/host/plain_launch.h"

namespace byoc {
namespace {

struct PackedShape {
  int tile_m, tile_n, warps;
  int tiles, operands;  // along N, and of the epilogue; both of all outputs
};

// `scheduler` is a last argument, for a kernel that takes one.
inline void launch_packed(const Call& call, PlainKernel& kernel, const PackedShape& shape,
                          const Problem& problem, const packed::Tensors& tensors, int64_t blocks,
                          void* scheduler = nullptr) {
  packed::Params p{tensors};
  p.m = problem.m, p.a = problem.a.data, p.a_leading = problem.a.leading;
  for (int i = 0; i < kMaxWeights; ++i) p.n[i] = problem.n[i], p.out[i] = problem.out[i];
  Operands<kMaxOperands> operands;
  for (int i = 0; i < shape.operands; ++i) {
    operands.at[i] = {problem.operands[i].data, index_map(problem.operands[i], 1)};
  }
  void* arguments[] = {&p, &operands, scheduler};
  kernel.launch(call, blocks, 32 * shape.warps, 1, arguments);
}

inline void multiply_packed(const Call& call, PlainKernel& kernel, const PackedShape& shape,
                            const Problem& problem, const packed::Tensors& tensors) {
  if (problem.m == 0) return;
  const int64_t blocks = shape.tiles * ceil_div(problem.m, shape.tile_m);
  launch_packed(call, kernel, shape, problem, tensors, blocks);
}

}  // namespace
}  // namespace byoc
