// The host side of a grouped GEMM whose weights are decoded in registers.
#pragma once

#include "byoc/experts/groups.h"
#include "byoc/gemm/packed/launch.h"

namespace byoc {
namespace {

template <class Scheduler>
void multiply_packed(const Call& call, PlainKernel& kernel, const PackedShape& shape,
                     const Problem& problem, const packed::Tensors& tensors,
                     const Scheduler& groups) {
  if (problem.m == 0) return;
  struct {
    typename Scheduler::Params scheduler;
    int tiles, whole_tiles, cluster;
  } order;
  KernelShape tile{};
  tile.tile_m = shape.tile_m, tile.tile_n = shape.tile_n;
  groups.order(call, problem, tile, order);
  launch_packed(call, kernel, shape, problem, tensors, order.tiles, &order.scheduler);
}

}  // namespace
}  // namespace byoc
