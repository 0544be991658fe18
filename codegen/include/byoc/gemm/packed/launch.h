// The host side of the kernels of packed weights.
#pragma once

#include <initializer_list>

#include "byoc/gemm/packed/params.h"
#include "byoc/gemm/problem.h"
#include "byoc/host/plain_launch.h"

namespace byoc {
namespace {

struct PackedShape {
  int tile_m, tiles, warps;  // `tiles` along N, of all outputs
  int operands;              // of all outputs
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

struct DenseWeight {
  void* data;
  int lines;
};

inline void expand_packed(const Call& call, PlainKernel& kernel, int runs,
                          std::initializer_list<DenseWeight> weights,
                          const packed::Tensors& tensors) {
  packed::Params p{tensors};
  int64_t blocks = 0;
  void** out = p.out;
  for (const DenseWeight& weight : weights) {
    *out++ = weight.data;
    blocks += ceil_div(weight.lines, packed::kExpandLines) * ceil_div(runs, packed::kExpandRuns);
  }
  void* arguments[] = {&p};
  kernel.launch(call, blocks, packed::kExpandThreads, 1, arguments);
}

}  // namespace
}  // namespace byoc
