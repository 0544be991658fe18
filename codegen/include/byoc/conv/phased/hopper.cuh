// The operands of a convolution in groups and phases, for the Hopper kernel; see ../hopper.cuh.
//
// With several groups the images lie along a spare axis of the window, and the tensor map's last
// dimension counts the groups. TMA then gives zeros past a group's last channel.
#pragma once

#include "byoc/conv/phased/window.cuh"
#include "byoc/gemm/hopper/load.cuh"

namespace byoc::hopper {

// Follows the depth tiles of one matrix from tap to tap. One thread feeds the whole block, and to
// work each tap out anew would take it longer than the MMAs of a stage.
template <bool InFilter>
class Walk {
  static constexpr int kBits = 10, kNowhere = -(1 << 30);
  int first_ = kNowhere;  // the tap's first depth tile
  // The producer has few registers. From the lowest byte: the taps left in this line, the lines
  // left in this plane, and what each of those starts from.
  uint32_t counts_;

  BYOC_DEVICE static uint32_t step(const PhasedWindow& window, int a) {
    return InFilter ? window.axes[a].tap_step : uint32_t(window.axes[a].pixel_step) << a * kBits;
  }

  BYOC_DEVICE void start(const PhasedWindow& window, const phased::Part& part, int depth_tile) {
    int within = depth_tile;
    int x = window.per_tap.split(within);
    first_ = depth_tile - within;
    const phased::Tap found = part.tap(window, x);
    tap = InFilter ? found.number : found.at[0] | (found.at[1] | found.at[2] << kBits) << kBits;
    const Divisor width = part.along(window, 2).taps, height = part.along(window, 1).taps;
    int y = width.split(x);
    height.split(y);
    counts_ = (width.value - 1 | height.value - 1 << 8) * 0x10001 - (x | y << 8);
  }

 public:
  uint32_t tap;  // its number in the filter, or else its three offsets from the window's corner

  BYOC_DEVICE uint16_t offset(int a) const { return tap >> a * kBits & (1 << kBits) - 1; }

  // Gives the depth tile's place within its tap. `starting` is told the matrix at the first call.
  template <class Starting>
  BYOC_DEVICE int go_to(const PhasedWindow& window, int batch, int depth_tile, Starting starting) {
    const uint32_t within = depth_tile - first_;
    if (within < window.per_tap.value) return within;
    if (within > window.per_tap.value) {
      const auto part = phased::Part::of(window, batch);
      if (first_ == kNowhere) starting(part);
      // Only a split tile starts late, and a constant saves the others the divisions.
      depth_tile ? start(window, part, depth_tile) : start(window, part, 0);
      return depth_tile - first_;
    }
    first_ = depth_tile;
    const uint32_t last_x = counts_ >> 16 & 0xff, last_y = counts_ >> 24;
    const uint32_t z = step(window, 0), y = step(window, 1), x = step(window, 2);
    if (counts_ & 0xff) {
      counts_ -= 1, tap += x;
    } else if (counts_ & 0xff00) {
      counts_ += last_x - 0x100, tap += y - last_x * x;
    } else {
      counts_ += counts_ >> 16, tap += z - last_y * y - last_x * x;
    }
    return 0;
  }
};

template <int Rank, int Extent, int Depth>
struct PhasedImage {
  const PhasedWindow& window;
  const CUtensorMap* map;
  int batch;
  mutable phased::Corner first, second;  // of each half of the tile
  int lines;
  bool halved;
  mutable Walk<false> walk;

  BYOC_DEVICE int bytes() const { return lines * kDepthBytes; }

  BYOC_DEVICE void load(uint8_t* smem, uint64_t* barrier, int depth_tile, bool paired,
                        int rank) const {
    const int channel = Depth * walk.go_to(window, batch, depth_tile, [&](const auto& part) {
      first.image += part.group, second.image += part.group;
    });
    const uint16_t z = walk.offset(0), y = walk.offset(1), x = walk.offset(2);
    auto copy = [&](auto instruction, const phased::Corner from, auto... destination) {
      if constexpr (Rank == 4) {
        instruction.copy(map, barrier, destination..., channel, from.at[2], from.at[1], from.image,
                         x, y);
      } else {
        instruction.copy(map, barrier, destination..., channel, from.at[2], from.at[1], from.at[0],
                         from.image, x, y, z);
      }
    };
    constexpr int kHalfBytes = Extent / 2 * kDepthBytes;
    if (halved && paired) {
      copy(cute::SM90_TMA_LOAD_IM2COL_MULTICAST{}, rank ? second : first, uint16_t{0b11},
           smem + rank * kHalfBytes);
    } else if (lines) {
      copy(cute::SM90_TMA_LOAD_IM2COL{}, first, smem);
      if (halved) copy(cute::SM90_TMA_LOAD_IM2COL{}, second, smem + kHalfBytes);
    }
  }

  BYOC_DEVICE void prefetch(int, int) const {}
};

// The filter is a batch of matrices, one for each tap.
template <class Panel>
struct FilterWalk : Panel {
  int matrix;
  Walk<true> walk;

  template <class... Arguments>
  BYOC_DEVICE static FilterWalk of(Arguments... arguments) {
    const Panel panel = Panel::of(arguments...);
    return {panel, panel.batch};
  }
};

template <class Panel>
struct PhasedFilter {
  const PhasedWindow& window;
  Panel& panel;

  BYOC_DEVICE int go_to(int depth_tile) const {
    const int within = panel.walk.go_to(window, panel.matrix, depth_tile, [&](const auto& part) {
      panel.first += part.group * window.group_rows;
    });
    panel.batch = panel.walk.tap;
    return within;
  }

  BYOC_DEVICE void load(uint8_t* smem, uint64_t* barrier, int depth_tile, bool paired,
                        int rank) const {
    panel.load(smem, barrier, go_to(depth_tile), paired, rank);
  }

  BYOC_DEVICE void prefetch(int depth_tile, int rank) const {
    panel.prefetch(go_to(depth_tile), rank);
  }
};

template <int Rank, int>
struct Phased : phased::Source {
  template <class T>
  BYOC_DEVICE static PhasedImage<Rank, T::kTileM, T::kDepth> left(const typename T::Params& p,
                                                                  const CUtensorMap* map,
                                                                  const CUtensorMap* edge,
                                                                  int first, int batch,
                                                                  bool halved) {
    const PhasedWindow& window = p.source.window;
    const auto rows = Panel<T::kTileM, T::kDepth, true>::of(map, edge, first, p.m, 0, halved);
    phased::Corner second{};
    if (rows.halved) second = phased::Corner::of(window, first + T::kTileM / 2);
    const auto corner = phased::Corner::of(window, first);
    return {window, rows.map, batch, corner, second, rows.lines, rows.halved};
  }

  template <class T>
  using Right = FilterWalk<Panel<T::kTileN, T::kDepth, true>>;

  template <class Params, class Panel>
  BYOC_DEVICE static PhasedFilter<Panel> right(const Params& p, Panel& panel) {
    return {p.source.window, panel};
  }
};

}  // namespace byoc::hopper
