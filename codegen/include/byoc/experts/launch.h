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
    static_cast<Params&>(p.source) = {p.depth_tiles, int(matrices.problem.n[0])};
  }
};

struct GatheredRows {
  struct Params : OwnRowsParams, GatherParams {};

  const void* index;
  bool wide;
  int64_t stored_rows;

  template <class P>
  void describe(const Matrices& matrices, P& p) const {
    const Problem& problem = matrices.problem;
    if (stored_rows > kLargestSize) matrices.call.fail("ValueError", "there are too many rows");
    matrices.right(p.b);
    const uint32_t row_bytes = problem.k * matrices.shape.element_bytes;
    p.source = {{p.depth_tiles, int(problem.n[0])},
                {problem.a.data, index, wide, int(stored_rows), row_bytes}};
  }
};

}  // namespace
}  // namespace byoc
