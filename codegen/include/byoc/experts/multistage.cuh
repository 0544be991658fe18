// The operands of a grouped GEMM, for the multistage kernel.
#pragma once

#include "byoc/experts/rows.cuh"
#include "byoc/gemm/dense/multistage.cuh"

namespace byoc::multistage {

struct GroupedRows : Dense, OwnRows {};

}  // namespace byoc::multistage
