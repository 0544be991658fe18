// The host side of the halo kernel.
#pragma once

#include "byoc/conv/general.h"
#include "byoc/conv/halo/params.h"
#include "byoc/host/plain_launch.h"

namespace byoc {
namespace {

// One block's pixels and output channels.
struct HaloTile {
  int rows, columns, slab, threads;
};

inline HaloAxis halo_axis(const Sweep& axis, int count) {
  return {static_cast<int>(axis.size), static_cast<int>(axis.outputs),
          static_cast<int>(axis.before), Divisor::of((axis.outputs + count - 1) / count)};
}

inline void launch_halo(const Call& call, PlainKernel& kernel, const Convolution& conv,
                        const HaloTile& tile) {
  if (!conv.check(call)) return;
  HaloParams p{conv.image, conv.filter, conv.out};
  p.z = halo_axis(conv.axes[0], 1);
  p.y = halo_axis(conv.axes[1], tile.rows);
  p.x = halo_axis(conv.axes[2], tile.columns);
  p.channels = conv.groups * conv.depth;
  p.columns = conv.groups * conv.filters;
  p.dilation = conv.axes[2].dilation;
  p.slabs = Divisor::of((p.columns + tile.slab - 1) / tile.slab);
  const int64_t planes = conv.images * p.z.outputs;
  const int64_t blocks = planes * p.y.tiles.value * p.x.tiles.value * p.slabs.value;
  if (blocks > kLargestSize) call.fail("ValueError", "the output is too large");
  auto operands = conv.epilogue_operands();
  void* arguments[] = {&p, &operands};
  kernel.launch(call, blocks, tile.threads, 1, arguments);
}

}  // namespace
}  // namespace byoc
