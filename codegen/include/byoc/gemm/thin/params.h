// What the host hands to the kernel for a few rows. Both g++ and nvcc read this file.
#pragma once

#include "byoc/gemm/params.h"

namespace byoc::thin {

constexpr int kStepDepth = 64;  // of K, that one warp takes at a time
constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr int kMostStages = 4;
constexpr int kMaxNormOperands = 4;

// The norm in front of the product. Its operands are vectors along K.
struct NormParams {
  float epsilon;
  const void* operands[kMaxNormOperands];
};

// A round is one step of each warp.
struct Params {
  int m, k, rounds;  // of a tile
  int n[kMaxWeights];
  int columns;                  // of a tile; fewer than fit, if that spreads the work more evenly
  int first_tile[kMaxWeights];  // of each output
  int tiles, stages, stage_bytes;
  int ahead;  // rounds that are prefetched into L2
  int lead;   // the next kernel may start when so many rounds are left
  const void *a, *b[kMaxWeights];
  int64_t a_leading, b_leading[kMaxWeights];
  void* out[kMaxWeights];
  NormParams norm;
};

}  // namespace byoc::thin
