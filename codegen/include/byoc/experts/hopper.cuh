// The operands of a grouped GEMM, for the Hopper kernel.
#pragma once

#include "byoc/experts/rows.cuh"
#include "byoc/gemm/dense/hopper.cuh"

namespace byoc::hopper {

struct GroupedRows : Dense, OwnRows {};

}  // namespace byoc::hopper
