// The first values of each row, as a stable sort would order them. A warp holds the row in its
// registers, and takes one value after the other.
#pragma once

#include "byoc/common/epilogue.cuh"
#include "byoc/routing/params.h"

namespace byoc::routing {

// Numbers in the order of the values. All NaNs are equal and on top, and so equal are both zeros.
BYOC_DEVICE uint32_t rank_of(float value) {
  const uint32_t bits = value == 0 ? 0 : __float_as_uint(value);
  return value != value ? ~0u : bits >> 31 ? ~bits : bits | 1u << 31;
}
BYOC_DEVICE uint32_t rank_of(int value) { return uint32_t(value) ^ 1u << 31; }

BYOC_DEVICE float warp_sum(float value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

// What lies past the row's end is minus infinity.
template <int Held>
BYOC_DEVICE void softmax(float (&x)[Held]) {
  float largest = x[0], total = 0;
#pragma unroll
  for (int i = 1; i < Held; ++i) largest = fmaxf(largest, x[i]);
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, distance));
#pragma unroll
  for (int i = 0; i < Held; ++i) total += x[i] = expf(x[i] - largest);
  const float share = 1 / warp_sum(total);
#pragma unroll
  for (int i = 0; i < Held; ++i) x[i] *= share;
}

// `Config` gives Score, Value (what that computes as), kWidth, kTaken, kDescending, kSoftmax,
// kNormalised, Index and an epilogue. A result whose type is void is not stored.
template <class Config>
BYOC_DEVICE void top_k(const TopKParams& p) {
  using Value = typename Config::Value;
  using Index = typename Config::Index;
  using Out = typename Config::Out;
  constexpr int kWidth = Config::kWidth, kTaken = Config::kTaken, kHeld = (kWidth + 31) / 32;
  static_assert(kTaken <= 32 || !Config::kNormalised);
  const int lane = threadIdx.x % 32;
  const int64_t row = int64_t{blockIdx.x} * kRowsOfABlock + threadIdx.x / 32;
  wait_for_earlier_kernels();
  if (row >= p.rows) return;

  const auto* scores = static_cast<const typename Config::Score*>(p.scores) + row * kWidth;
  Value x[kHeld] = {};
  uint32_t ranks[kHeld], places[kHeld];  // one that is gone has the lowest rank, at no place
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    places[i] = min(32 * i + lane, kWidth);
    if constexpr (Config::kSoftmax) x[i] = -INFINITY;
    if (places[i] < kWidth) x[i] = Value(scores[places[i]]);
  }
  if constexpr (Config::kSoftmax) softmax(x);
#pragma unroll
  for (int i = 0; i < kHeld; ++i)
    ranks[i] = places[i] == kWidth ? 0 : Config::kDescending ? rank_of(x[i]) : ~rank_of(x[i]);

#pragma unroll 1
  for (int first = 0; first < kTaken; first += 32) {
    const int count = min(kTaken - first, 32);
    Value value = 0;
    uint32_t index = 0;
#pragma unroll 1
    for (int turn = 0; turn < count; ++turn) {
      uint32_t best = 0, place = kWidth;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) best = max(best, ranks[i]);
      best = __reduce_max_sync(~0u, best);
#pragma unroll
      for (int i = 0; i < kHeld; ++i) place = ranks[i] == best ? min(place, places[i]) : place;
      place = __reduce_min_sync(~0u, place);
      Value own = 0;
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        if (places[i] == place) own = x[i], ranks[i] = 0, places[i] = kWidth;
      }
      own = __shfl_sync(~0u, own, place % 32);
      if (lane == turn) value = own, index = place;
    }
    if constexpr (Config::kNormalised) value /= warp_sum(value);
    if (lane >= count) return;
    const int64_t at = row * kTaken + first + lane;
    if constexpr (!std::is_void_v<Index>) static_cast<Index*>(p.indices)[at] = index;
    if constexpr (!std::is_void_v<Out>) static_cast<Out*>(p.values)[at] = Out(Config::apply(&value));
  }
}

}  // namespace byoc::routing

#define BYOC_TOP_K(name, Config)                                                  \
  extern "C" __global__ void __launch_bounds__(32 * byoc::routing::kRowsOfABlock) \
      name(const byoc::routing::TopKParams params) {                              \
    byoc::routing::top_k<Config>(params);                                         \
  }
