// What the host hands to the kernels of packed weights. Both g++ and nvcc read this file.
#pragma once

#include "byoc/gemm/params.h"

namespace byoc::packed {

struct Tensors {
  const void* at[24];
};

// Of the kernel for few rows.
struct Params {
  Tensors packed;
  void* out[kMaxWeights];
  int m, n[kMaxWeights];
  const void* a;
  int64_t a_leading;
};

}  // namespace byoc::packed
