// A convolution whose groups are too narrow for tensor cores, such as a depthwise one.
//
// A thread keeps the fp32 sums of a tile of pixels and a few channels in registers. It loads each
// pixel under the tile once, and adds it to every output whose window covers it. The filter is
// (taps, depth, filters), so that it is read along the channels too.
#pragma once

#include "byoc/conv/direct/params.h"
#include "byoc/conv/finish.cuh"

namespace byoc::direct {

// A thread's `Count` outputs along one axis. They lie a dilation apart, and so share their pixels
// as if there were none. The window is `Turns` times `Taps`, of which the latter are unrolled.
template <int Count, int Taps, int Turns, int Stride, int Dilation, bool Transposed>
struct Run {
  static constexpr int kCount = Count, kTaps = Taps, kTurns = Turns, kDilation = Dilation;
  static constexpr int kStride = Stride;
  static constexpr bool kTransposed = Transposed;
  static constexpr int kBack = (Taps - 1) / Stride;
  static constexpr int kSpan =
      Transposed ? (Count - 1) / Stride + kBack + 1 : (Count - 1) * Stride + Taps;
  // So many outputs are the first to meet their taps.
  static constexpr int kLeading = Transposed ? Stride : 1;
  static_assert(!Transposed || (Count % Stride == 0 && Turns == 1));

  // Negative if the output does not meet that pixel of the span.
  BYOC_DEVICE static constexpr int tap(int output, int pixel) {
    const int tap = Transposed ? output + (kBack - pixel) * Stride : pixel - output * Stride;
    return tap < Taps ? tap : -1;
  }

  // At most kMet outputs meet a pixel, from this one on. To unroll the others too is slow to build.
  static constexpr int kReached = Transposed ? Taps : kBack + 1;
  static constexpr int kMet = Count < kReached ? Count : kReached;
  BYOC_DEVICE static constexpr int first_met(int pixel) {
    const int first = Transposed ? (pixel - kBack) * Stride : pixel / Stride - kBack;
    return first < 0 ? 0 : first > Count - kMet ? Count - kMet : first;
  }

  const DirectAxis& axis;
  int first_output, first_pixel;

  BYOC_DEVICE Run(const DirectAxis& axis, int tile) : axis(axis) {
    if constexpr (Transposed) {
      first_output = tile * Count - axis.before % Stride;
      first_pixel = tile * (Count / Stride) + axis.before / Stride - kBack;
    } else {
      first_output = tile / Dilation * Count * Dilation + tile % Dilation;
      first_pixel = first_output * Stride - axis.before;
    }
  }

  // What lies before the axis wraps around, and so is past its end.
  BYOC_DEVICE uint32_t pixel(int i) const { return first_pixel + i * uint32_t{Dilation}; }
  BYOC_DEVICE uint32_t output(int i) const { return first_output + i * uint32_t{Dilation}; }
  BYOC_DEVICE bool has_pixel(int i) const { return pixel(i) < uint32_t(axis.size); }
  BYOC_DEVICE bool has_output(int i) const { return output(i) < uint32_t(axis.outputs); }
};

// `Config` gives Element, the runs Z, Y and X, and a thread's kLanes output channels, which belong
// to kGroups groups. A group's depth is kDepthTurns times kDepth. kAllGroups and kFilters, those of
// a group, are constants too, which puts the offsets along a line into the loads themselves.
template <class Config, class Epilogue>
struct Thread {
  using Element = typename Config::Element;
  using Z = typename Config::Z;
  using Y = typename Config::Y;
  using X = typename Config::X;
  using Finish = Finisher<Epilogue, Config::kLanes>;
  static constexpr int kLanes = Config::kLanes, kDepth = Config::kDepth;
  static constexpr int kInputs = Config::kGroups * kDepth,
                       kLanesPerGroup = kLanes / Config::kGroups;
  static constexpr int kWholeDepth = kDepth * Config::kDepthTurns;
  static constexpr int64_t kChannels = Config::kAllGroups * kWholeDepth;
  static constexpr int64_t kColumns = Config::kAllGroups * Config::kFilters;
  // A transposed filter has its groups ahead of its depth.
  static constexpr int64_t kDepthStride = X::kTransposed ? Config::kFilters : kColumns;
  static constexpr int kLineTaps = X::kTaps * X::kTurns, kLines = Y::kTaps * Y::kTurns;
  static_assert(Config::kGroups == 1 || (X::kTransposed ? kWholeDepth : Config::kDepthTurns) == 1);

  const DirectParams& p;
  const Z z;
  const Y y;
  const X x;
  float sums[Y::kCount][X::kCount][kLanes] = {};

  // The unrolled taps from (`top`, `left`) on. The pointers are those of the window's first tap.
  BYOC_DEVICE void add(const Element* corner, const Element* filter, int top, int left) {
    constexpr int64_t across = kChannels * X::kDilation;
    const int64_t down = kChannels * Y::kDilation * x.axis.size;
    corner += top * down + left * across;
    filter += (top * kLineTaps + left) * kWholeDepth * kColumns;
    float weights[Y::kTaps][X::kTaps][kDepth][kLanes];
#pragma unroll
    for (int line = 0; line < Y::kSpan; ++line) {
      const Element* from = corner + line * down;
      // Or nvcc adds the pixel first, and its offset is no longer part of the load.
      if constexpr (sizeof(Element) * kInputs == 4) asm("" : "+l"(from));
#pragma unroll
      for (int pixel = 0; pixel < X::kSpan; ++pixel) {
        const bool inside = y.has_pixel(top + line) & x.has_pixel(left + pixel);
        float inputs[kInputs];
        Pack<Element, kInputs>::read_or_zeros(from + pixel * across, inside).widen(inputs);
#pragma unroll
        for (int i = 0; i < Y::kMet; ++i) {
          const int row = Y::first_met(line) + i, tap_y = Y::tap(row, line);
          if (tap_y < 0) continue;
#pragma unroll
          for (int j = 0; j < X::kMet; ++j) {
            const int column = X::first_met(pixel) + j, tap_x = X::tap(column, pixel);
            if (tap_x < 0) continue;
            if (row < Y::kLeading && column < X::kLeading) {
              read_weights(weights[tap_y][tap_x], filter, tap_y * kLineTaps + tap_x);
            }
            multiply(sums[row][column], inputs, weights[tap_y][tap_x]);
          }
        }
      }
    }
  }

  BYOC_DEVICE void read_weights(float (&weights)[kDepth][kLanes], const Element* filter,
                                int tap) const {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      const Element* from = filter + kColumns * kWholeDepth * tap + kDepthStride * i;
      Pack<Element, kLanes>::read(from).widen(weights[i]);
    }
  }

  BYOC_DEVICE static void multiply(float (&sums)[kLanes], const float (&inputs)[kInputs],
                                   const float (&weights)[kDepth][kLanes]) {
#pragma unroll
    for (int i = 0; i < kDepth * kLanes; ++i) {
      const int depth = i / kLanes, lane = i % kLanes;
      sums[lane] =
          fmaf(inputs[lane / kLanesPerGroup * kDepth + depth], weights[depth][lane], sums[lane]);
    }
  }

  // The plane of the image under a tap, or one past the last. Z is never unrolled.
  BYOC_DEVICE uint32_t plane_under(int tap) const {
    if constexpr (!X::kTransposed) return z.pixel(tap);
    const int distance = z.first_output + z.axis.before - tap * Z::kDilation;
    return distance < 0 || distance % Z::kStride ? z.axis.size : distance / Z::kStride;
  }

  BYOC_DEVICE void accumulate(int image, int column) {
    const int channel = column / Config::kFilters * kWholeDepth;
    const int first =
        X::kTransposed ? channel * Config::kFilters + column % Config::kFilters : column;
#pragma unroll 1
    for (int tap = 0; tap < Z::kTurns; ++tap) {
      if (plane_under(tap) >= uint32_t(z.axis.size)) continue;
      const int64_t plane = int64_t{image} * z.axis.size + plane_under(tap);
      const int64_t pixel = (plane * y.axis.size + y.first_pixel) * x.axis.size + x.first_pixel;
      const auto* corner = static_cast<const Element*>(p.image) + pixel * kChannels + channel;
      const auto* filter = static_cast<const Element*>(p.filter) + first +
                           kColumns * (tap * kLines * kLineTaps * kWholeDepth);
#pragma unroll 1
      for (int turn = 0; turn < Y::kTurns * X::kTurns * Config::kDepthTurns; ++turn) {
        const int depth = turn % Config::kDepthTurns * kDepth, part = turn / Config::kDepthTurns;
        add(corner + depth, filter + kDepthStride * depth, part / X::kTurns * Y::kTaps,
            part % X::kTurns * X::kTaps);
      }
    }
  }

  BYOC_DEVICE void store(const Finish& finisher, int image) const {
#pragma unroll
    for (int row = 0; row < Y::kCount; ++row) {
      if (!y.has_output(row)) continue;
      const int line = (image * z.axis.outputs + z.output(0)) * y.axis.outputs + y.output(row);
      const int start = line * x.axis.outputs;
      typename Finish::Values values[X::kCount];
#pragma unroll
      for (int i = 0; i < X::kCount; ++i) {
        values[i] = finisher.read(start + (x.has_output(i) ? x.output(i) : 0));
      }
#pragma unroll
      for (int i = 0; i < X::kCount; ++i) {
        if (x.has_output(i)) finisher.store(start + x.output(i), sums[row][i], values[i]);
      }
    }
  }

  BYOC_DEVICE static void run(const DirectParams& p, const Operand* operands) {
    int index = blockIdx.x * kDirectThreads + threadIdx.x;
    if (index >= p.threads) return;
    int x = p.slab.split(index);
    int y = p.x.tiles.split(x);
    int slab = p.y.tiles.split(y);
    int z = p.slabs.split(slab);
    const int image = p.z.tiles.split(z), column = (slab * p.slab.value + index) * kLanes;
    Thread thread{p, {p.z, z}, {p.y, y}, {p.x, x}};
    wait_for_earlier_kernels();
    const Finish finisher(operands, p.out, column, kColumns);
    thread.accumulate(image, column);
    thread.store(finisher, image);
  }
};

}  // namespace byoc::direct

#define BYOC_DIRECT_CONV(name, Config, Epilogue)                                        \
  using Kernel = byoc::direct::Thread<Config, Epilogue>;                                \
  extern "C" __global__ void __launch_bounds__(byoc::kDirectThreads, Config::kResident) \
      name(const __grid_constant__ byoc::DirectParams params,                           \
           const __grid_constant__ Kernel::Finish::Arguments operands) {                \
    Kernel::run(params, operands.at);                                                   \
  }
