// A GEMM and its kernel, as generated code describes them to the host side.
#pragma once

#include <algorithm>

#include "byoc/gemm/params.h"
#include "byoc/host/entry.h"
#include "byoc/host/strided.h"

namespace byoc {
// Local to each object file, so that two of them can share a library whatever built them.
namespace {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Problem {
  int64_t batch, m, k;
  int64_t n[kMaxWeights];
  Strided a, b[kMaxWeights];
  void* out[kMaxWeights];
  Strided operands[kMaxOperands];
  int spare_sms = 0;        // multiprocessors left to a kernel on another stream
  bool may_overlap = true;  // false overrules the launch's `overlap`
  bool uneven = false;      // as its source is, which then places the results

  bool suits_tma(int element_bytes) const {
    int alignment = a.alignment();
    for (const Strided& matrix : b) alignment = std::min(alignment, matrix.alignment());
    return alignment * element_bytes >= 16;
  }
};

struct KernelShape {
  bool tma;
  int tile_m, tile_n, threads, stage_bytes, other_shared_bytes;
  int element_bytes, out_bytes;
  int store_columns;  // of one TMA store; 0 if the kernel stores without TMA
  int groups, products, operands;
  bool a_k_major, b_k_major;
  bool tf32;  // TMA rounds fp32 operands as it loads them

  int weights() const { return groups * products; }
};

// The operands of which the two blocks of a cluster load half each.
struct Halved {
  bool left, right;
};

}  // namespace
}  // namespace byoc
