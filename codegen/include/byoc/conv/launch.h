// The host side of a convolution: what it has in place of a GEMM's left matrix.
#pragma once

#include "byoc/conv/sweep.h"
#include "byoc/gemm/dense/launch.h"

namespace byoc {
namespace {

// An NHWC tensor. For TMA, all taps of a line may be `joined`, and count as the channels of one.
// The tensor map then has a pixel for each place of the window, and these overlap.
class Im2col {
 public:
  using Params = Window;

  Im2col(const Call& call, const void* data, int element_bytes, int64_t images, Sweep y, Sweep x,
         int64_t channels, int joined)
      : data_(data),
        element_bytes_(element_bytes),
        images_(images),
        y_(y),
        x_(x),
        pixel_(channels),
        line_(x.size * channels),
        channels_(joined * channels) {
    y.check(call);
    x.check(call);
    if (joined > 1) {
      pixel_ *= x.stride;
      x_ = {.size = x.outputs, .outputs = x.outputs, .taps = 1, .stride = 1, .dilation = 1};
    }
  }

  template <class P>
  void describe(const Matrices& matrices, P& p) const {
    const bool tma = matrices.shape.tma, tf32 = matrices.shape.tf32;
    // With TMA the problem's K is that of one tap.
    p.source = window_of(y_, x_, tma ? p.depth_tiles : channels_);
    if (tma) {
      p.depth_tiles *= y_.taps * x_.taps;
      matrices.for_panels(p.m, matrices.shape.tile_m, matrices.halved.left, matrices.maps,
                          [&](CUtensorMap* map, int rows) { encode(map, rows, tf32); });
    }
    const int64_t bits = pixel_ * element_bytes_ | 16;
    p.a = {data_, pixel_, {}, static_cast<int>(bits & -bits)};
    matrices.right(p.b);
  }

 private:
  void encode(CUtensorMap* map, int box_rows, bool tf32) const {
    const cuuint64_t bytes = element_bytes_;
    const cuuint64_t sizes[4] = {cuuint64_t(channels_), cuuint64_t(x_.size), cuuint64_t(y_.size),
                                 cuuint64_t(images_)};
    const cuuint64_t strides[3] = {pixel_ * bytes, line_ * bytes, y_.size * line_ * bytes};
    // The box in which a window's corner moves, from the image's first and last pixels.
    const int lower[2] = {int(-x_.before), int(-y_.before)};
    const int upper[2] = {int(x_.after - x_.reach()), int(y_.after - y_.reach())};
    const cuuint32_t steps[4] = {1, cuuint32_t(x_.stride), cuuint32_t(y_.stride), 1};
    BYOC_CUDA(cuTensorMapEncodeIm2col, map, tma_type(element_bytes_, /*input=*/tf32), 4,
              const_cast<void*>(data_), sizes, strides, lower, upper, kDepthBytes / bytes, box_rows,
              steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }

  const void* data_;
  int element_bytes_;
  int64_t images_;
  Sweep y_, x_;
  int64_t pixel_, line_;  // strides
  int64_t channels_;
};

}  // namespace
}  // namespace byoc
