// The host side of a convolution in groups and phases: its scheduler, and its source.
#pragma once

#include "byoc/conv/general.h"
#include "byoc/conv/phased/params.h"
#include "byoc/gemm/banded/launch.h"
#include "byoc/gemm/dense/launch.h"

namespace byoc {
namespace {

struct Interleaved {
  struct Params : BandedParams {
    Rounds rounds;
  };

  Banded banded;
  int longest_run;  // even, so that a multicast pair stays together

  template <class P>
  Halved order(const Call& call, const Problem& problem, const KernelShape& shape, P& p) const {
    const Halved halved = banded.order(call, problem, shape, p);
    const int tiles = p.scheduler.order.per_batch.value, run = std::min(tiles, longest_run);
    p.scheduler.rounds = {Divisor::of(run * problem.batch), Divisor::of(run),
                          Divisor::of(tiles % run), tiles / run};
    return halved;
  }

  template <class P>
  int share_out(P& p, int clusters) const {
    return banded.share_out(p, clusters);
  }
};

// `Rank` is that of the image's tensor map. The second parameter is the multistage kernel's.
template <int Rank, int>
class Phased {
 public:
  using Params = PhasedWindow;

  // The convolution must have been checked, and must not be empty.
  [[gnu::noinline]] explicit Phased(const Convolution& conv)
      : conv_(conv), taps_(conv.transposed ? conv.groups : 1) {
    for (int a = 2; a >= 0; --a) {
      const Sweep& sweep = conv.axes[a];
      PhasedAxis& axis = window_.axes[a];
      axis.size = sweep.size, axis.outputs = sweep.outputs, axis.first_phase = phase_count_;
      conv.transposed ? add_phases(sweep, axis) : add_whole(sweep, axis);
      axis.rows = Divisor::of(ceil_div(sweep.outputs, axis.phases.value));
      taps_ *= sweep.taps;
    }
    window_.columns = conv.groups * conv.filters;
    window_.filters = conv.filters;
    window_.group_rows = conv.transposed ? 0 : conv.filters;
    window_.group_taps = conv.transposed;
  }

  Problem problem() const {
    Problem problem{.batch = conv_.groups,
                    .m = conv_.images,
                    .k = most_taps_ * conv_.depth,
                    .n = {conv_.filters},
                    .out = {conv_.out},
                    .uneven = true};
    for (const PhasedAxis& axis : window_.axes) {
      problem.batch *= axis.phases.value;
      problem.m *= axis.rows.value;
    }
    std::copy_n(conv_.operands, kMaxOperands, problem.operands);
    return problem;
  }

  template <class P>
  void describe(const Matrices& matrices, P& p) const {
    const KernelShape& shape = matrices.shape;
    const int bytes = shape.element_bytes, tiles = ceil_div(conv_.depth * bytes, kDepthBytes);
    p.source = window_;
    p.source.per_tap = Divisor::of(shape.tma ? tiles : conv_.depth);
    p.source.tap_bytes = shape.tma ? tiles * kDepthBytes : conv_.depth * bytes;
    // The loaders get a matrix's number in place of its offset.
    const IndexMap same{.stride = {1}, .modes = 1};
    p.a = {conv_.image, conv_.groups * conv_.depth, same};
    p.b[0] = {conv_.filter, taps_ * conv_.depth, same};
    if (!shape.tma) return;
    matrices.for_panels(p.m, shape.tile_m, matrices.halved.left, matrices.maps,
                        [&](CUtensorMap* map, int rows) { encode_image(map, rows, bytes); });
    const Mode filters{conv_.transposed ? conv_.filters : window_.columns, p.b[0].leading};
    const Mode taps{taps_, conv_.depth};
    const TiledTensor filter{conv_.filter, bytes, /*input=*/true, conv_.depth, filters, taps};
    matrices.for_panels(
        conv_.filters, shape.tile_n, matrices.halved.right, matrices.maps + 1,
        [&](CUtensorMap* map, int rows) { filter.encode(map, kDepthBytes / bytes, rows); });
  }

 private:
  void add_whole(const Sweep& sweep, PhasedAxis& axis) {
    axis.corner = -sweep.before, axis.stride = sweep.stride;
    axis.pixel_step = sweep.dilation, axis.tap_step = taps_;
    axis.phases = Divisor::of(1);
    window_.phases[phase_count_++] = {Divisor::of(sweep.taps), 0, 0};
    most_taps_ *= sweep.taps;
  }

  // Output `row * stride + phase` meets pixel `row + (phase + before - tap * dilation) / stride`,
  // if that is whole. A phase takes its taps from the last, so that its pixels ascend.
  void add_phases(const Sweep& sweep, PhasedAxis& axis) {
    const int64_t common = std::gcd(sweep.stride, sweep.dilation), period = sweep.stride / common;
    axis.corner = -ceil_div(std::max<int64_t>(sweep.reach() - sweep.before, 0), sweep.stride);
    axis.stride = 1;
    axis.pixel_step = sweep.dilation / common, axis.tap_step = -period * taps_;
    axis.phases = Divisor::of(sweep.stride);
    for (int phase = 0; phase < sweep.stride; ++phase) {
      Phase& own = window_.phases[phase_count_++];
      for (int64_t tap = sweep.taps - 1; tap >= std::max<int64_t>(sweep.taps - period, 0); --tap) {
        const int64_t distance = phase + sweep.before - tap * sweep.dilation;
        if (distance % sweep.stride) continue;
        own = {Divisor::of(tap / period + 1), int(distance / sweep.stride - axis.corner),
               int(tap * taps_)};
      }
    }
    most_taps_ *= ceil_div(sweep.taps, period);
  }

  void encode_image(CUtensorMap* map, int box_rows, int bytes) const {
    cuuint64_t sizes[Rank] = {cuuint64_t(conv_.depth)}, strides[Rank - 1];
    cuuint32_t steps[Rank] = {1};
    // The box in which a window's corner moves, from the image's first and last pixels.
    int lower[Rank - 2], upper[Rank - 2];
    strides[0] = conv_.groups * conv_.depth * bytes;
    for (int i = 0; i < Rank - 2; ++i) {
      const Sweep& sweep = conv_.axes[2 - i];
      const PhasedAxis& axis = window_.axes[2 - i];
      sizes[i + 1] = axis.size, strides[i + 1] = strides[i] * axis.size, steps[i + 1] = axis.stride;
      lower[i] = axis.corner;
      upper[i] = conv_.transposed ? int(axis.rows.value) - axis.size + axis.corner
                                  : sweep.after - sweep.reach();
    }
    sizes[Rank - 1] = conv_.images * conv_.groups, steps[Rank - 1] = 1;
    if (conv_.groups > 1) strides[Rank - 2] = conv_.depth * bytes;
    BYOC_CUDA(cuTensorMapEncodeIm2col, map, tma_type(bytes, /*input=*/true), Rank,
              const_cast<void*>(conv_.image), sizes, strides, lower, upper, kDepthBytes / bytes,
              box_rows, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }

  const Convolution& conv_;
  PhasedWindow window_{};
  int phase_count_ = 0;
  int64_t taps_;           // in a row of the filter; while an axis is added, of those inside it
  int64_t most_taps_ = 1;  // of one phase
};

}  // namespace
}  // namespace byoc
