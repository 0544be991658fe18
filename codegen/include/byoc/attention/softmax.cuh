// What the attention kernels do between and after their two products, for one warp's 16 queries.
//
// Register i of a tile holds column i / 4 * 8 + lane % 4 * 2 + i % 2, of row lane / 4 if i / 2 is
// even and of the row 8 below if it is odd. WGMMA and mma.sync agree on that.
#pragma once

#include "byoc/attention/masks.cuh"
#include "byoc/attention/steps.cuh"
#include "byoc/common/dependent_launch.cuh"

namespace byoc::attention {

// Which rows of the result are zeros, where the softmax alone would give NaN.
enum class Guard { kNone, kAllMasked, kAnyNan };

// Masks that are constant over a warp's tile leave it open, or cover it evenly.
enum class Cover { kOpen, kEven, kMixed };

enum class Scores { kUnscaled, kScaled, kNegligible };

// The masks' copies must have arrived.
template <class Masks>
BYOC_DEVICE Cover survey(Masks& masks) {
  if constexpr (Masks::kBytes == 0) return Cover::kOpen;
  if (!__all_sync(kWholeWarp, masks.survey())) return Cover::kMixed;
  return masks.changes_nothing() ? Cover::kOpen : Cover::kEven;
}

// The softmax of rows that arrive a tile at a time. `T` gives kTileN, Masks and Sink.
template <class T>
class OnlineSoftmax {
  static constexpr int kCount = T::kTileN / 2;
  // Two to this power is zero in fp32.
  static constexpr float kUnderflow = -160.0f;
  // Above this, the rounding of a product would show in the weights.
  static constexpr float kLargeExponent = 1024.0f;

  float peak_[2] = {kMinusInfinity, kMinusInfinity}, rescale_[2];

  BYOC_DEVICE static float largest(const float (&scores)[kCount], int half) {
    float even = scores[half * 2], odd = scores[half * 2 + 1];
#pragma unroll
    for (int i = half * 2 + 4; i < kCount; i += 4) {
      even = maximum(even, scores[i]);
      odd = maximum(odd, scores[i + 1]);
    }
    return maximum(even, odd);
  }

  BYOC_DEVICE static void multiply(float (&scores)[kCount], float factor) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] *= factor;
  }

 public:
  float sums[2] = {};  // this thread's share of each row's

  // For the warp whose first query is `row`. `Sink` is void, or the type of the sinks.
  BYOC_DEVICE static OnlineSoftmax start(const Params& p, int batch, int row) {
    OnlineSoftmax softmax{};
    if constexpr (!std::is_void_v<typename T::Sink>) {
      const auto* sinks = static_cast<const typename T::Sink*>(p.sink.data) + p.sink.batch(batch);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = min(row + int(threadIdx.x % 32 / 4) + half * 8, p.queries - 1);
        softmax.start_with_sink(half, static_cast<float>(sinks[query * p.sink.row_stride]), p);
      }
    }
    return softmax;
  }

  BYOC_DEVICE void start_with_sink(int half, float sink, const Params& p) {
    peak_[half] = sink * p.sink_scale;
    // The four threads of a row share its weight of 1.
    sums[half] = peak_[half] == kMinusInfinity ? 0.0f : 0.25f;
  }

  BYOC_DEVICE float peak(int half) const { return peak_[half]; }

  BYOC_DEVICE Scores mask(float (&scores)[kCount], const typename T::Masks& masks, Cover cover,
                          const Params& p) const {
    if (cover == Cover::kOpen) return Scores::kUnscaled;
    if (cover == Cover::kEven) {
      auto negligible = [&](int half) {
        const float bound = masks.masked(largest(scores, half) * p.scale);
        return bound == kMinusInfinity || (bound - peak_[half]) * p.exponent < kUnderflow;
      };
      if (__all_sync(kWholeWarp, negligible(0) & negligible(1))) return Scores::kNegligible;
    }
    multiply(scores, p.scale);
    masks.apply(scores);
    return Scores::kScaled;
  }

  // Turns scores that are not negligible into weights, which are not yet divided by their sum.
  BYOC_DEVICE void weigh(float (&scores)[kCount], Scores state, const Params& p,
                         const Item<T>& item, int row, int key) {
    item.hide_unseen_keys(scores, p, row, key);
    weigh(scores, state, p);
  }

  BYOC_DEVICE void weigh(float (&scores)[kCount], Scores state, const Params& p) {
    const float scale = state == Scores::kScaled ? 1.0f : p.scale;
    float origin[2], offset[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float peak = largest(scores, half);
      peak = maximum(peak, __shfl_xor_sync(kWholeWarp, peak, 1));
      peak = maximum(peak, __shfl_xor_sync(kWholeWarp, peak, 2));
      peak = maximum(peak_[half], peak * scale);
      origin[half] = peak == kMinusInfinity ? 0.0f : peak;
      offset[half] = origin[half] * p.exponent;
      rescale_[half] = hardware_exp2((peak_[half] - origin[half]) * p.exponent);
      peak_[half] = peak;
    }
    // One multiply-add for each score, unless a peak is huge, as that of a fully masked row is.
    float factor = scale * p.exponent;
    if (__any_sync(kWholeWarp, fmaxf(fabsf(offset[0]), fabsf(offset[1])) > kLargeExponent)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = __fmul_rn(scores[i], scale) - origin[i / 2 % 2];
      factor = p.exponent;
      offset[0] = offset[1] = 0.0f;
    }
    sums[0] *= rescale_[0];
    sums[1] *= rescale_[1];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = hardware_exp2(fmaf(scores[i], factor, -offset[i / 2 % 2]));
      sums[i / 2 % 2] += scores[i];
    }
  }

  // Brings the weighted values of earlier tiles to the scale of the last one's weights.
  template <int Count>
  BYOC_DEVICE void rescale(float (&values)[Count]) const {
#pragma unroll
    for (int i = 0; i < Count; ++i) values[i] *= rescale_[i / 2 % 2];
  }
};

// The weights of 16 keys, as the first operand of a 16-bit MMA.
template <class Element>
BYOC_DEVICE void pack_weights(const float* weights, uint32_t* packed) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    packed[i] = bit_cast<uint32_t>(make_pair<Element>(weights[2 * i], weights[2 * i + 1]));
  }
}

// Divides a row's values by its sum.
template <Guard Kind>
class Normaliser {
  float factor_;
  bool zeros_;

 public:
  BYOC_DEVICE explicit Normaliser(float sum)
      : factor_(Kind == Guard::kAllMasked && sum == 0.0f ? 0.0f : __fdividef(1.0f, sum)),
        zeros_(Kind == Guard::kAnyNan && !(sum > 0.0f)) {}
  BYOC_DEVICE float operator()(float value) const { return zeros_ ? 0.0f : value * factor_; }
};

template <class T>
constexpr int kStorePitch = T::kStoreLine + 16;
template <class T>
constexpr int kStoreBytes = kWarpRows * kStorePitch<T>;

// Divides by the sums and stores. `T` gives Out, kGuard, kValueDepth, kAlignedOut and kStoreLine.
template <class T, int Count>
BYOC_DEVICE void store_rows(const float (&values)[Count], const float (&sums)[2], const Params& p,
                            const Item<T>& item, int row, uint8_t* buffer) {
  using Out = typename T::Out;
  const int queries = item.queries(p);
  if (row >= queries) return;
  const int lane = threadIdx.x % 32;
  auto of_row = [&](int half) {
    const float sum = sums[half] + __shfl_xor_sync(kWholeWarp, sums[half], 1);
    return Normaliser<T::kGuard>(sum + __shfl_xor_sync(kWholeWarp, sum, 2));
  };
  const Normaliser<T::kGuard> normalised[] = {of_row(0), of_row(1)};
  auto result = [&](int i) { return normalised[i / 2 % 2](values[i]); };
  Out* out = static_cast<Out*>(const_cast<void*>(p.out.data)) + p.out.batch(item.batch) +
             row * p.out.row_stride;

  if constexpr (!T::kAlignedOut) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      const int line = lane / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
      if (row + line < queries && column < T::kValueDepth) {
        out[line * p.out.row_stride + column * p.out.column_stride] = static_cast<Out>(result(i));
      }
    }
  } else {
    // Through shared memory, kStoreLine bytes of each row at a time, which are written whole.
    constexpr int kColumns = T::kStoreLine / sizeof(Out), kPitch = kStorePitch<T>;
    constexpr int kPieces = T::kStoreLine / 16, kLines = 32 / kPieces;
#pragma unroll
    for (int first = 0; first < T::kValueDepth; first += kColumns) {
      __syncwarp();
#pragma unroll
      for (int i = first / 2; i < (first + kColumns) / 2; i += 2) {
        if (i >= Count) break;
        auto* line = reinterpret_cast<Out*>(buffer + (lane / 4 + i / 2 % 2 * 8) * kPitch);
        *reinterpret_cast<Pair<Out>*>(line + i / 4 * 8 - first + lane % 4 * 2) =
            make_pair<Out>(result(i), result(i + 1));
      }
      __syncwarp();
      const int column = first + lane % kPieces * (kColumns / kPieces);
#pragma unroll
      for (int pass = 0; pass < kWarpRows / kLines; ++pass) {
        const int line = pass * kLines + lane / kPieces;
        if (row + line < queries && column < T::kValueDepth) {
          *reinterpret_cast<uint4*>(out + line * p.out.row_stride + column) =
              *reinterpret_cast<const uint4*>(buffer + line * kPitch + lane % kPieces * 16);
        }
      }
    }
  }
}

}  // namespace byoc::attention
