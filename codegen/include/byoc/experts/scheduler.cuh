// Deals out the tiles of groups of rows, each of which has its own weights.
#pragma once

#include "byoc/common/dependent_launch.cuh"
#include "byoc/experts/params.h"
#include "byoc/experts/rows.cuh"

namespace byoc {

template <class Params>
class CountedQueue {
  const Params& p_;
  int next_ = blockIdx.x, tiles_;

 public:
  BYOC_DEVICE explicit CountedQueue(const Params& p)
      : p_(p), tiles_(p.scheduler.count_tiles()) {}

  BYOC_DEVICE int rank() const { return 0; }
  BYOC_DEVICE bool ends_in_a_split() const { return false; }
  BYOC_DEVICE bool done() const { return next_ >= tiles_; }

  BYOC_DEVICE Work take() {
    const Work work{next_, 0, p_.depth_tiles, false};
    next_ += gridDim.x;
    return work;
  }
};

// The rows of a group are neighbours, and only the card knows how many. A whole warp reads the
// groups' ends, 32 at a time, and numbers the tiles without gaps. So an empty group costs nothing,
// and no kernel has to run in front.
struct Grouped : GroupedParams {
  static constexpr bool kWaits = true;
  // Tiles of rows that meet a tile of weights one after the other, and so find it in L2.
  static constexpr int kBand = 16;

  struct Group {
    int start, end, tiles;
  };

  BYOC_DEVICE int start_of(int group) const {
    return group == 0 ? 0 : group >= groups ? rows : min(max(ends[group - 1], 0), rows);
  }

  // This lane's, of those from `first` on.
  BYOC_DEVICE Group read(int first) const {
    const int group = first + threadIdx.x % 32, start = start_of(group), end = start_of(group + 1);
    int rounded = max(end - start, 0) + tile_m.value - 1;
    return {start, end, tile_m.split(rounded)};
  }

  BYOC_DEVICE int count_tiles() const {
    wait_for_earlier_kernels(/*next_may_start=*/false);
    int tiles = 0;
#pragma unroll 4
    for (int first = 0; first < groups; first += 32) {
      const Group own = read(first);
      // Groups that overlap have no right result. An assert's call would cost WGMMA its pipeline.
      if (own.end < own.start) __trap();
      tiles += own.tiles;
    }
    return __reduce_add_sync(~0u, tiles) * tiles_n.value;
  }

  BYOC_DEVICE bool has(int index) const { return index < count_tiles(); }
  BYOC_DEVICE bool shares_right() const { return false; }

  template <int TileM, int TileN, int Groups>
  BYOC_DEVICE Tile locate(int index) const {
    static_assert(Groups == 1 && 2 * TileM <= OwnRows::kPeriod);
    int slot = tiles_n.split(index), first = 0;
    Group own;
#pragma unroll 1
    for (;; first += 32) {
      own = read(first);
      const int tiles = __reduce_add_sync(~0u, own.tiles);
      if (slot < tiles) break;
      slot -= tiles;
    }
    int up_to = own.tiles;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int below = __shfl_up_sync(~0u, up_to, step);
      if (threadIdx.x % 32 >= step) up_to += below;
    }
    const int lane = __popc(__ballot_sync(~0u, up_to <= slot));
    auto of_group = [&](int value) { return __shfl_sync(~0u, value, lane); };
    slot -= of_group(up_to - own.tiles);

    const int band = slot / kBand * kBand;
    const uint32_t height = min(of_group(own.tiles) - band, kBand);
    const uint32_t within = (slot - band) * tiles_n.value + index;
    const int start = of_group(own.start) + (band + within % height) * TileM;
    const int count = min(of_group(own.end) - start, TileM);
    // The last tiles move back into the matrix, since TMA is slow to fill lines outside it.
    const int row = max(min(start, rows - TileM), 0);
    return {OwnRows::as_batch(start, count), 0, row, int(within / height) * TileN, first + lane};
  }

  template <class Params>
  using Queue = CountedQueue<Params>;
};

// Each row names its group, and is a tile of its own. For a few rows, that saves sorting them.
struct Picked : PickedParams {
  static constexpr bool kWaits = true;

  BYOC_DEVICE int count_tiles() const { return rows * tiles_n.value; }
  BYOC_DEVICE bool has(int) const { return true; }
  BYOC_DEVICE bool shares_right() const { return false; }

  template <int TileM, int TileN, int Groups>
  BYOC_DEVICE Tile locate(int index) const {
    const int row = tiles_n.split(index);
    wait_for_earlier_kernels(/*next_may_start=*/false);
    const int64_t group =
        wide ? static_cast<const int64_t*>(picks)[row] : static_cast<const int*>(picks)[row];
    if (group < 0 || group >= groups) __trap();
    const int first = max(min(row, rows - TileM), 0);
    return {OwnRows::as_batch(row, 1), 0, first, index * TileN, int(group)};
  }

  template <class Params>
  using Queue = CountedQueue<Params>;
};

}  // namespace byoc
