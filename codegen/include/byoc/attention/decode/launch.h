// The host side of the kernel for few queries: how many warps and blocks split an item's keys.
#pragma once

#include <cmath>

#include "byoc/attention/decode/params.h"
#include "byoc/attention/launch.h"

namespace byoc::attention::decode {
namespace {

struct KernelShape {
  int tile_n, block_bytes, warp_bytes;
  bool clusters;
};

struct Layout {
  int group;
  int64_t mask_rows;
  bool float_masks;
  int warps, splits;  // zero leaves it to the sizes
  int prefetched;
  struct {
    Operand table;
    int64_t size, count, stride;
  } pages[2];
};

class Launcher {
  // So many keep enough bytes in flight for one multiprocessor's share of the bandwidth.
  static constexpr int kWarpsPerProcessor = 8, kUsualWarps = 4;

 public:
  Launcher(const char* name, const void* image, const char* arch, KernelShape shape)
      : function_(name, image, arch, Function::kAllSharedMemory), shape_(shape) {}

  [[gnu::noinline]] void launch(const Call& call, const Layout& layout, const Problem& problem) {
    const int64_t groups = problem.batch / layout.group;
    const int64_t per_group = (layout.group * problem.queries + 15) / 16;
    const int64_t items = groups * per_group;
    if (!problem.needs_kernel(call, std::max(items, per_group * 16))) return;
    const Device& device = call.device();
    DeviceScope scope(device);

    const int64_t tiles = (problem.keys + shape_.tile_n - 1) / shape_.tile_n;
    const int room =
        std::min((device.shared_bytes - shape_.block_bytes) / shape_.warp_bytes, kMostWarps);
    const int most_splits = shape_.clusters ? largest_cluster(device, room) : 1;
    const int usual = shape_.clusters || items > device.sm_count ? kUsualWarps : kMostWarps;
    const int warps = std::min<int64_t>({layout.warps ? layout.warps : usual, room, tiles});
    int splits = std::clamp(layout.splits, 1, most_splits);
    while (!layout.splits && 2 * splits <= most_splits && splits * warps < tiles &&
           2 * splits * warps * items <= kWarpsPerProcessor * device.sm_count) {
      splits *= 2;
    }
    if (items * splits > kLargestCount) splits = 1;

    Params p{problem.params(groups, per_group)};
    p.group = layout.group;
    p.rows_per_head = Divisor::of(problem.queries);
    p.splits = Divisor::of(splits);
    p.mask_rows = layout.mask_rows;
    p.prefetched = shape_.clusters ? layout.prefetched : 0;
    p.finite_fills = layout.float_masks;
    for (float fill : problem.fills) p.finite_fills |= fill != 0 && std::isfinite(fill);
    for (int i = 0; i < 2; ++i) {
      const auto& [table, size, count, stride] = layout.pages[i];
      p.pages[i] = {table.view(), Divisor::of(size), count, stride};
    }

    Grid grid(items * splits, warps * 32, 1, shared_bytes(warps), call.stream());
    if (splits > 1) {
      grid.add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {unsigned(splits), 1, 1};
    }
    void* arguments[] = {&p};
    function_.launch(device, grid, /*overlap=*/true, arguments);
  }

 private:
  int shared_bytes(int warps) const { return shape_.block_bytes + warps * shape_.warp_bytes; }

  // A part of a card may hold smaller ones than the whole.
  int largest_cluster(const Device& device, int warps) {
    return largest_cluster_.get(device.index, [&] {
      const CUfunction function = function_.on(device);
      RelaxedCapture relaxed;
      BYOC_CUDA(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED,
                1);
      const Grid grid(kMostSplits, warps * 32, 1, shared_bytes(warps), nullptr);
      int size;
      BYOC_CUDA(cuOccupancyMaxPotentialClusterSize, &size, function, &grid);
      return std::clamp(size, 1, kMostSplits);
    });
  }

  Function function_;
  KernelShape shape_;
  PerDevice<int> largest_cluster_;
};

}  // namespace
}  // namespace byoc::attention::decode
