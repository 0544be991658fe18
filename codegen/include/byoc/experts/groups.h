// The host side of a grouped GEMM's schedulers.
#pragma once

#include "byoc/experts/params.h"
#include "byoc/gemm/problem.h"

namespace byoc {
namespace {

struct WholeTiles {
  template <class P>
  static Halved count(const Call& call, int64_t groups, int64_t tiles, P& p) {
    if (groups == 0) call.fail("ValueError", "there are rows, but no group for them");
    if (std::max(tiles, groups) > kLargestSize) call.fail("ValueError", "the output is too large");
    p.tiles = p.whole_tiles = tiles;
    p.cluster = 1;
    return {};
  }

  template <class P>
  int share_out(P& p, int clusters) const {
    return std::min(p.tiles, clusters);
  }
};

struct Grouped : WholeTiles {
  using Params = GroupedParams;

  const void* ends;
  int64_t groups;

  template <class P>
  Halved order(const Call& call, const Problem& problem, const KernelShape& shape, P& p) const {
    const int64_t m = problem.m, tiles_n = ceil_div(problem.n[0], shape.tile_n);
    p.scheduler = {static_cast<const int*>(ends), int(groups), int(m), Divisor::of(shape.tile_m),
                   Divisor::of(tiles_n)};
    // Each group may end in a tile of one row.
    const int64_t filled = std::min(groups, m);
    return count(call, groups, (filled + (m - filled) / shape.tile_m) * tiles_n, p);
  }
};

struct Picked : WholeTiles {
  using Params = PickedParams;

  const void* picks;
  int64_t groups;
  bool wide;

  template <class P>
  Halved order(const Call& call, const Problem& problem, const KernelShape& shape, P& p) const {
    const int64_t tiles_n = ceil_div(problem.n[0], shape.tile_n);
    p.scheduler = {picks, wide, int(groups), int(problem.m), Divisor::of(tiles_n)};
    return count(call, groups, problem.m * tiles_n, p);
  }
};

}  // namespace
}  // namespace byoc
