// The host side of the kernel for a few rows: tiles that keep every multiprocessor equally busy.
#pragma once

#include "byoc/gemm/problem.h"
#include "byoc/gemm/thin/params.h"
#include "byoc/host/function.h"

namespace byoc {
namespace {

struct ThinShape {
  int tile_n, groups, products, operands;
};

// The choices that need no other kernel.
struct ThinLaunch {
  int stages, stage_bytes, shared_bytes;
};

class ThinKernel {
 public:
  ThinKernel(const char* name, const void* image, const char* arch, ThinShape shape)
      : function_(name, image, arch, Function::kAllSharedMemory), shape_(shape) {}

  [[gnu::noinline]] void launch(const Call& call, const Problem& problem, const ThinLaunch& how,
                                const thin::NormParams& norm = {}) {
    if (problem.m == 0) return;
    const Device& device = call.device();
    DeviceScope scope(device);
    // Two kernels share a multiprocessor only if it need not divide its memory anew between them.
    prepared_.get(device.index, [&] {
      RelaxedCapture relaxed;
      BYOC_CUDA(cuFuncSetAttribute, function_.on(device),
                CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100);
      return true;
    });

    thin::Params p{};
    p.m = problem.m, p.k = problem.k;
    p.rounds = ceil_div(problem.k, thin::kStepDepth * thin::kWarps);
    p.stages = how.stages, p.stage_bytes = how.stage_bytes;
    p.a = problem.a.data, p.a_leading = problem.a.leading;
    p.norm = norm;
    for (int i = 0; i < shape_.groups; ++i) p.n[i] = problem.n[i], p.out[i] = problem.out[i];
    for (int i = 0; i < shape_.groups * shape_.products; ++i) {
      p.b[i] = problem.b[i].data, p.b_leading[i] = problem.b[i].leading;
    }
    Operands<kMaxOperands> operands;
    for (int i = 0; i < shape_.operands * shape_.groups; ++i) {
      operands.at[i] = {problem.operands[i].data, index_map(problem.operands[i], 1)};
    }

    // The narrowest tiles that need no more waves than the widest.
    const int waves = ceil_div(divide(p, shape_.tile_n), device.sm_count);
    int columns = 1;
    while (divide(p, columns) > int64_t{waves} * device.sm_count) ++columns;
    const int round_bytes = columns * shape_.products * thin::kWarps * kDepthBytes;
    p.ahead = ceil_div(kAheadBytes, round_bytes);
    p.lead = ceil_div(kLeadBytes, round_bytes);

    Grid grid(ceil_div(p.tiles, waves), thin::kThreads, 1, how.shared_bytes, call.stream());
    void* arguments[] = {&p, &operands};
    function_.launch(device, grid, problem.may_overlap, arguments);
  }

 private:
  // Of one block's weights; Params has their meaning. More of either was slower on an H200.
  static constexpr int kAheadBytes = 16 << 10, kLeadBytes = 32 << 10;

  // Cuts the outputs into tiles of that width, and counts them.
  int divide(thin::Params& p, int columns) const {
    p.columns = columns, p.tiles = 0;
    for (int i = 0; i < shape_.groups; ++i) {
      p.first_tile[i] = p.tiles;
      p.tiles += ceil_div(p.n[i], columns);
    }
    return p.tiles;
  }

  Function function_;
  ThinShape shape_;
  PerDevice<bool> prepared_;
};

}  // namespace
}  // namespace byoc
