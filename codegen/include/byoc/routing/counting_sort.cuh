// A stable sort of integers of a small range. Each block counts all keys for itself, and then places
// its own share of them, so no block waits for another and there is no workspace.
#pragma once

#include "byoc/common/dependent_launch.cuh"
#include "byoc/common/math.cuh"
#include "byoc/routing/params.h"

namespace byoc::routing {

// The sum over this thread and those before it, of which the first `Bins` count.
template <int Bins>
BYOC_DEVICE int sum_up_to(int value, int (&of_warps)[32]) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(~0u, value, step);
    if (lane >= step) value += below;
  }
  if constexpr (Bins <= 32) return value;
  if (lane == 31) of_warps[warp] = value;
  __syncthreads();
  return value + __reduce_add_sync(~0u, lane < warp ? of_warps[lane] : 0);
}

// `Results` gives Key, kLow, kHigh, kBins, kDescending and kRoundsCounts. Its `place` stores where a
// key goes, and its `count` what there is of a bin. The block has a thread for each bin.
template <class Results>
BYOC_DEVICE void counting_sort(const SortParams& p, const Results& results) {
  constexpr int kBins = Results::kBins, kLow = Results::kLow, kHigh = Results::kHigh;
  constexpr int kAtOnce = 8;
  // Each bin's keys in front of the block's share, and the others.
  __shared__ int counts[2][kBins], of_warps[2][32];
  // How many of a round's keys each warp has in a bin. A word more keeps bins in different banks.
  __shared__ uint32_t in_warps[kBins][kMostSortThreads / 32 / 4 + 1];
  const int thread = threadIdx.x, threads = blockDim.x, lane = thread % 32, warp = thread / 32;
  const int first = blockIdx.x * p.share, last = min(first + p.share, p.count);
  const auto* keys = static_cast<const typename Results::Key*>(p.keys);
  auto bin_at = [&](int at, int end) {
    if (at >= end) return -1;
    const int64_t given = keys[at];
    const int key = given < kLow ? kLow : given > kHigh ? kHigh : given;
    return Results::kDescending ? kHigh - key : key - kLow;
  };

  if (thread < kBins) {
    counts[0][thread] = counts[1][thread] = 0;
#pragma unroll
    for (uint32_t& word : in_warps[thread]) word = 0;
  }
  __syncthreads();
  wait_for_earlier_kernels();
  int bin = bin_at(first + thread, last);
#pragma unroll 1
  for (int at = thread; at < p.count; at += kAtOnce * threads) {
    int bins[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) bins[i] = bin_at(at + i * threads, p.count);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (bins[i] >= 0) atomicAdd(&counts[at + i * threads >= first][bins[i]], 1);
    }
  }
  __syncthreads();

  const int behind = thread < kBins ? counts[1][thread] : 0;
  const int count = thread < kBins ? counts[0][thread] + behind : 0;
  int end = sum_up_to<kBins>(count, of_warps[0]);
  int* const next = counts[0];  // from here on: where the block's next key of a bin goes
  if (thread < kBins) next[thread] = end - behind;
  if (blockIdx.x == 0) {
    if constexpr (Results::kRoundsCounts) end = sum_up_to<kBins>(float(count), of_warps[1]);
    results.count(thread, count, end);
  }

#pragma unroll 1
  for (int round = first; round < last; round += threads) {
    const uint32_t equals = __match_any_sync(~0u, bin);
    const int ahead_in_warp = __popc(equals & ((1u << lane) - 1));
    const bool leads = bin >= 0 && ahead_in_warp == 0;
    auto* own = reinterpret_cast<uint8_t*>(in_warps[max(bin, 0)]);
    if (leads) own[warp] = __popc(equals);
    __syncthreads();
    if (bin >= 0) {
      int to = next[bin] + ahead_in_warp;
#pragma unroll
      for (int other = 0; other < kMostSortThreads / 32; ++other) to += other < warp ? own[other] : 0;
      results.place(round + thread, to, Results::kDescending ? kHigh - bin : kLow + bin);
    }
    if (round + threads >= last) return;
    __syncthreads();
    if (leads) own[warp] = 0, atomicAdd(&next[bin], __popc(equals));
    __syncwarp();
    bin = bin_at(round + threads + thread, last);
  }
}

}  // namespace byoc::routing

#define BYOC_COUNTING_SORT(name, Results)                                        \
  extern "C" __global__ void __launch_bounds__(byoc::routing::kMostSortThreads)  \
      name(const byoc::routing::SortParams params, const Results results) {      \
    byoc::routing::counting_sort(params, results);                               \
  }
