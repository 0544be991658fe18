// The operands of a grouped GEMM, for the Hopper kernel.
#pragma once

#include "byoc/experts/gather.cuh"
#include "byoc/gemm/dense/hopper.cuh"

namespace byoc::hopper {

struct GroupedRows : Dense, OwnRows {};

// TMA cannot gather.
struct GatheredRows : Dense, Gather {
  struct Nothing {
    BYOC_DEVICE int bytes() const { return 0; }
    BYOC_DEVICE void load(uint8_t*, uint64_t*, int, bool, int) const {}
    BYOC_DEVICE void prefetch(int, int) const {}
  };

  template <class T, class... Place>
  BYOC_DEVICE static Nothing left(const Place&...) {
    return {};
  }
};

}  // namespace byoc::hopper
