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
  // The same for blocks that run one after the other, so that nothing hides their start and merge.
  static constexpr int kTilesForLoneBlocks = 32;
  static constexpr int kReservedBytes = 1024;  // of shared memory, by the driver for each block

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
  Shares shares_for(int64_t items, int64_t tiles, const Device& device, Shares most) {
    const int processors = device.sm_count;
    auto at_once = [&](int warps) { return resident_blocks(device, warps) * processors; };
    // Whole items would leave many multiprocessors idle, or give some twice the work of the others.
    const bool is_uneven =
        items > processors || (2 * items > processors && 4 * items <= 3 * processors);
    if (is_uneven && most.splits > 1 && 2 * items <= at_once(kFewWarps) &&
        tiles >= kTilesForMoreWarps * kFewWarps * 2) {
      return {kFewWarps, 2, 1};
    }
    if (items <= processors) return spread(items, tiles, processors, most);
    // A second wave that is partly empty costs more than smaller blocks do.
    for (int warps = kFewWarps; warps > 1; --warps) {
      if (items <= at_once(warps)) return {warps, 1, 1};
    }
    return {tiles >= kTilesForLoneBlocks * kMostWarps ? kMostWarps : kFewWarps, 1, 1};
  }

  // As many blocks as run at once, each on a multiprocessor of its own.
  static Shares spread(int64_t items, int64_t tiles, int processors, Shares most) {
    int splits = 1;
    // Clusters of more than two blocks lie within one GPC, and leave some of the card unused.
    while (2 * splits <= most.splits && splits * kFewWarps < tiles &&
           2 * splits * items <= (splits == 1 ? processors : processors * 3 / 4)) {
      splits *= 2;
    }
    int parts = 1;
    // Pairs are placed as freely as single blocks, so a second launch gains less over them.
    if (tiles >= kTilesForMoreLaunches * kMostWarps * (splits == 2 ? 4 : splits)) {
      const int64_t blocks = std::min<int64_t>(processors / items, tiles / (2 * kMostWarps));
      const int pairs = blocks > most.parts ? std::min(2, most.splits) : 1;
      const int clusters = std::min<int64_t>(blocks / pairs, most.parts);
      if (2 * clusters * pairs >= 3 * splits) splits = pairs, parts = clusters;
    }
    const bool is_long = tiles >= kTilesForMoreWarps * kFewWarps * splits * parts;
    return {is_long ? kMostWarps : kFewWarps, splits, parts};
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
        layout.shares.warps ? layout.shares : shares_for(items, tiles, device, most);
    const int parts = std::min(shares.parts, most.parts);

    Params p{problem.params(groups, per_group)};
    p.group = layout.group;
    p.rows_per_head = Divisor::of(problem.queries);
    p.mask_rows = layout.mask_rows;
    p.prefetched = shape_.hopper ? 1 : 0;
    p.finite_fills = layout.float_masks;
    for (float fill : problem.fills) p.finite_fills |= fill != 0 && std::isfinite(fill);
    for (int i = 0; i < 2; ++i) {
      const auto& [table, size, count, stride] = layout.pages[i];
      p.pages[i] = {table.view(), Divisor::of(size), count, stride};
    }
    p.saved = layout.spare;
    p.prologue = layout.prologue;
    TensorMaps<2> maps{};
    p.tma = shape_.hopper && problem.keys >= shape_.tile_n &&
            describe(problem.k, shape_.depth, maps.at[0]) &&
            describe(problem.v, shape_.value_depth, maps.at[1]);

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
  bool describe(const Operand& operand, int depth, CUtensorMap& map) const {
    const int bytes = operand.element_bytes, step = kTmaStep / bytes;
    const Mode lines{shape_.tile_n, operand.tensor.leading};
    const Mode starts{(operand.elements - operand.offset) / step, step};
    if (starts.extent < 1 || starts.extent > INT_MAX) return false;
    TiledTensor tensor{operand.at(operand.offset), bytes, /*input=*/false, depth, lines, starts};
    tensor.promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    tensor.encode(&map, 128 / bytes, shape_.tile_n);
    return true;
  }

  int shared_bytes(int warps) const { return shape_.block_bytes + warps * shape_.warp_bytes; }

  // On one multiprocessor, each of whose four quarters has 512 registers for a lane.
  int resident_blocks(const Device& device, int warps) {
    const int most_warps = resident_warps_.get(device.index, [&] {
      const CUfunction function = function_.on(device);
      RelaxedCapture relaxed;
      int registers;
      BYOC_CUDA(cuFuncGetAttribute, &registers, CU_FUNC_ATTRIBUTE_NUM_REGS, function);
      return 4 * (512 / std::max((registers + 7) / 8 * 8, 32));
    });
    return std::min(most_warps / warps, (device.shared_bytes + kReservedBytes) /
                                            (shared_bytes(warps) + kReservedBytes));
  }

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
  PerDevice<int> resident_warps_, largest_cluster_;
};

}  // namespace
}  // namespace byoc::attention::decode
