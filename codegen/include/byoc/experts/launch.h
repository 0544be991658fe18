// The host side of a grouped GEMM's policies.
#pragma once

#include "byoc/experts/groups.h"
#include "byoc/gemm/dense/launch.h"

namespace byoc {
namespace {

struct GroupedRows {
  using Params = OwnRowsParams;

  template <class P>
  void describe(const Matrices& matrices, P& p) const {
    Dense().describe(matrices, p);
    p.source = {p.depth_tiles, int(matrices.problem.n[0])};
  }
};

}  // namespace
}  // namespace byoc
