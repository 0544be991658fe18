// The operands of a convolution in groups and phases, for the multistage kernel. K runs over a
// group's channels under one tap of the phase after another, in pieces that span no two taps.
#pragma once

#include "byoc/conv/copy.cuh"
#include "byoc/conv/phased/window.cuh"

namespace byoc::multistage {

template <int, int PieceBytes>
struct Phased : phased::Source {
  // A thread loads the same 16 bytes of the depth for each of a few lines. `visit` gets where a
  // piece of its `i`th line goes, and the piece's tap and channel, if it lies within the depth.
  template <class Panel, class Visit>
  BYOC_DEVICE static void for_pieces(const PhasedWindow& window, const phased::Part& part,
                                     uint8_t* smem, int depth_tile, Visit visit) {
    const int line = threadIdx.x / Panel::kChunks, byte = threadIdx.x % Panel::kChunks * 16;
#pragma unroll 2
    for (int at = 0; at < 16; at += PieceBytes) {
      int channel = depth_tile * Panel::kDepth + (byte + at) / Panel::kSize;
      const int index = window.per_tap.split(channel);
      const phased::Tap tap = part.tap(window, index);
#pragma unroll
      for (int i = 0; i < Panel::kLines / Panel::kLinesPerPass; ++i) {
        visit(smem + Panel::offset(line + i * Panel::kLinesPerPass, byte) + at, i, tap, channel,
              index < part.taps(window));
      }
    }
  }

  template <class Params, class Panel>
  struct Left {
    static constexpr int kRows = Panel::kLines / Panel::kLinesPerPass, kSize = Panel::kSize;

    const Params& p;
    const phased::Part part;
    phased::Corner corners[kRows];
    const uint8_t* starts[kRows];

    BYOC_DEVICE Left(const Params& p, const Tile& tile)
        : p(p), part(phased::Part::of(p.source.window, tile.batch)) {
      const PhasedWindow& window = p.source.window;
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        // Rows past the end are never stored, so any pixels will do for them.
        const int row = tile.row + threadIdx.x / Panel::kChunks + i * Panel::kLinesPerPass;
        corners[i] = phased::Corner::of(window, min(row, p.m - 1));
        const int64_t pixel = phased::pixel_at(window, corners[i].image, corners[i].at);
        starts[i] = static_cast<const uint8_t*>(p.a.data) +
                    (pixel * p.a.leading + part.group * window.per_tap.value) * kSize;
      }
    }

    BYOC_DEVICE void load(uint8_t* smem, int depth_tile) const {
      const PhasedWindow& window = p.source.window;
      for_pieces<Panel>(
          window, part, smem, depth_tile,
          [&](uint8_t* to, int i, const phased::Tap& tap, int channel, bool within) {
            const int64_t offset = phased::pixel_at(window, 0, tap.at) * p.a.leading + channel;
            const bool valid = within && is_inside(window, corners[i], tap);
            copy_or_zero<PieceBytes>(to, valid ? starts[i] + offset * kSize : p.a.data, valid);
          });
    }
  };

  template <class Panel, class Params>
  BYOC_DEVICE static void load_right(const Params& p, uint8_t* smem, int number, int64_t batch,
                                     int first, int columns, int depth_tile) {
    const Matrix& weight = p.b[number];
    const PhasedWindow& window = p.source.window;
    const auto part = phased::Part::of(window, batch);
    const auto* origin = static_cast<const uint8_t*>(weight.data);
    for_pieces<Panel>(
        window, part, smem, depth_tile,
        [&](uint8_t* to, int i, const phased::Tap& tap, int channel, bool within) {
          const int column = first + threadIdx.x / Panel::kChunks + i * Panel::kLinesPerPass;
          const int64_t offset = (part.group * window.group_rows + column) * weight.leading +
                                 (tap.number * window.per_tap.value + channel);
          const bool valid = within && column < columns;
          copy_or_zero<PieceBytes>(to, valid ? origin + offset * Panel::kSize : origin, valid);
        });
  }
};

}  // namespace byoc::multistage
