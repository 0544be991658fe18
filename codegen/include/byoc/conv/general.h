// A convolution of any kind, as generated code describes it to the host side of its kernels.
#pragma once

#include "byoc/conv/sweep.h"
#include "byoc/host/strided.h"

namespace byoc {
namespace {

// Images and results have their channels last. `depth` and `filters` are those of one group.
struct Convolution {
  int64_t images;
  Sweep axes[3];  // z, y and x
  int64_t groups, depth, filters;
  bool transposed;
  const void *image, *filter;
  void* out;
  Strided operands[kMaxOperands];

  // Whether there is anything to compute.
  [[gnu::noinline]] bool check(const Call& call) const {
    int64_t pixels = images;
    for (const Sweep& axis : axes) {
      transposed ? axis.check_transposed(call) : axis.check(call);
      pixels *= axis.outputs;
    }
    if (pixels > kLargestSize) {
      call.fail("ValueError", "a convolution must give fewer than 2^31 - 2^16 pixels");
    }
    return pixels > 0;
  }

  Operands<kMaxOperands> epilogue_operands() const {
    Operands<kMaxOperands> found{};
    for (int i = 0; i < kMaxOperands && operands[i].data; ++i) {
      found.at[i] = {operands[i].data, index_map(operands[i], 1)};
    }
    return found;
  }
};

}  // namespace
}  // namespace byoc
