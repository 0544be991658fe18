// The host side of the kernel for few queries: how many warps and blocks split an item's keys.
#pragma once

#include <cmath>

#include "byoc/attention/decode/params.h"
#include "byoc/attention/launch.h"

namespace byoc::attention::decode {
namespace {

struct KernelShape {
  int tile_n, depth, value_depth, block_bytes, warp_bytes, part_bytes;
  bool hopper, has_prologue;
};

// A block's warps, a cluster's blocks, and an item's clusters.
struct Shares {
  int warps, splits, parts;
};

struct Layout {
  int group;
  int64_t mask_rows;
  bool float_masks;
  Shares shares;  // zeros leave them to the sizes
  int prefetched, tma;
  struct {
    Operand table;
    int64_t size, count, stride;
  } pages[2];
  void* spare;
  int64_t spare_bytes;
  PrologueArguments prologue;
};

class Launcher {
  // Such a block leaves room for those of the kernels before and behind it.
  static constexpr int kFewWarps = 4;
  // Tiles for each warp, from which on more warps repay their merge, and more blocks a launch.
  static constexpr int kTilesForMoreWarps = 8, kTilesForMoreLaunches = 8;

 public:
  Launcher(const char* name, const void* image, const char* arch, KernelShape shape)
      : function_(name, image, arch, Function::kAllSharedMemory), shape_(shape) {}

  [[gnu::noinline]] void launch(const Call& call, const Layout& layout, const Problem& problem) {
    const int64_t groups = problem.batch / layout.group;
    const int64_t per_group = (layout.group * problem.queries + 15) / 16;
    const int64_t items = groups * per_group;
    // Without keys the result is zeros, but a prologue still has its stores and its checks.
    if (shape_.has_prologue && items && !problem.keys) {
      start(call, layout, problem, groups, per_group);
    }
    if (problem.needs_kernel(call, std::max(items, per_group * 16))) {
      start(call, layout, problem, groups, per_group);
    }
  }

 private:
  // As many blocks as run at once, each on a multiprocessor of its own.
  static Shares shares_for(int64_t items, int64_t tiles, int processors, Shares most) {
    int splits = 1;
    // Clusters of more than two blocks lie within one GPC, and leave some of the card unused.
    while (2 * splits <= most.splits && splits * kFewWarps < tiles &&
           2 * splits * items <= (splits == 1 ? processors : processors * 3 / 4)) {
      splits *= 2;
    }
    int parts = 1;
    if (tiles >= kTilesForMoreLaunches * kMostWarps * splits) {
      const int64_t blocks = std::min<int64_t>(processors / items, tiles / (2 * kMostWarps));
      const int pairs = blocks > most.parts ? std::min(2, most.splits) : 1;
      const int clusters = std::min<int64_t>(blocks / pairs, most.parts);
      if (2 * clusters * pairs >= 3 * splits) splits = pairs, parts = clusters;
    }
    const bool is_long = tiles >= kTilesForMoreWarps * kFewWarps * splits * parts;
    return {is_long && items <= processors ? kMostWarps : kFewWarps, splits, parts};
  }

  void start(const Call& call, const Layout& layout, const Problem& problem, int64_t groups,
             int64_t per_group) {
    const Device& device = call.device();
    DeviceScope scope(device);
    const int64_t items = groups * per_group;
    const int64_t tiles = std::max<int64_t>((problem.keys + shape_.tile_n - 1) / shape_.tile_n, 1);
    const int room =
        std::min((device.shared_bytes - shape_.block_bytes) / shape_.warp_bytes, kMostWarps);
    // In the second launch, each warp takes one part.
    const int gatherers = std::min(room, shape_.hopper ? kFewWarps : kMostWarps);
    Shares most{int(std::min<int64_t>(room, tiles)),
                shape_.hopper ? largest_cluster(device, room) : 1};
    most.parts =
        std::clamp<int64_t>(layout.spare ? layout.spare_bytes / shape_.part_bytes / items : 0, 1,
                            gatherers * most.splits);
    if (items * most.splits > kLargestCount) most.splits = 1;
    const Shares shares =
        layout.shares.warps ? layout.shares : shares_for(items, tiles, device.sm_count, most);
    const int parts = std::min(shares.parts, most.parts);

    Params p{problem.params(groups, per_group)};
    p.group = layout.group;
    p.rows_per_head = Divisor::of(problem.queries);
    p.mask_rows = layout.mask_rows;
    p.prefetched = shape_.hopper ? layout.prefetched : 0;
    p.finite_fills = layout.float_masks;
    for (float fill : problem.fills) p.finite_fills |= fill != 0 && std::isfinite(fill);
    for (int i = 0; i < 2; ++i) {
      const auto& [table, size, count, stride] = layout.pages[i];
      p.pages[i] = {table.view(), Divisor::of(size), count, stride};
    }
    p.saved = layout.spare;
    p.prologue = layout.prologue;
    TensorMaps<2> maps{};
    const bool tma = layout.tma && shape_.hopper && problem.keys >= shape_.tile_n &&
                     describe(problem.k, shape_.depth, maps.at[0], layout.tma) &&
                     describe(problem.v, shape_.value_depth, maps.at[1], layout.tma);
    p.tma = tma ? layout.tma : 0;

    auto run = [&](int warps, int splits, int clusters) {
      p.splits = Divisor::of(splits), p.parts = Divisor::of(clusters);
      Grid grid(items * clusters * splits, warps * 32, 1, shared_bytes(warps), call.stream());
      if (splits > 1) {
        grid.add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION).clusterDim = {unsigned(splits), 1, 1};
      }
      void* arguments[] = {&p, &maps};
      function_.launch(device, grid, /*overlap=*/true, arguments);
    };
    run(std::min(shares.warps, most.warps), std::min(shares.splits, most.splits), parts);
    if (parts == 1) return;
    p.gathered = parts, p.prefetched = 0;
    run(gatherers, (parts + gatherers - 1) / gatherers, 1);
  }

  // False if TMA's coordinates do not reach the tensor's end.
  bool describe(const Operand& operand, int depth, CUtensorMap& map, int mode) const {
    const int bytes = operand.element_bytes, step = kTmaStep / bytes;
    const Mode lines{shape_.tile_n, operand.tensor.leading};
    const Mode starts{(operand.elements - operand.offset) / step, step};
    if (starts.extent < 1 || starts.extent > INT_MAX) return false;
    TiledTensor tensor{operand.at(operand.offset), bytes, /*input=*/false, depth, lines, starts};
    if (!(mode & 4)) tensor.promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    tensor.encode(&map, 128 / bytes, shape_.tile_n);
    return true;
  }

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
