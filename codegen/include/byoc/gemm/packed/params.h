// What the host hands to the kernels of packed weights. Both g++ and nvcc read this file.
#pragma once

#include "byoc/gemm/params.h"

namespace byoc::packed {

// A block of the kernel that expands weights takes so many lines, and so many runs of each.
constexpr int kExpandLines = 16, kExpandRuns = 64, kExpandThreads = 256;

struct Tensors {
  const void* at[24];
};

struct Params {
  Tensors packed;
  void* out[kMaxWeights];
  int m, n[kMaxWeights];
  const void* a;
  int64_t a_leading;
};

}  // namespace byoc::packed
