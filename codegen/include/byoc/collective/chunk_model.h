// How many chunks a GEMM and its collective are cut into; docs/overlap.md explains the model.
//
// Every rank must get the same answer, so it reads only what they all share: the collective's
// shape, the number of ranks and their link. Neither this rank's shard of the weight nor its card
// comes in.
#pragma once

#include <algorithm>
#include <cstdint>

#include "byoc/collective/link.h"

namespace byoc::chunk_model {

enum class Pattern { kAllReduce, kReduceScatter, kAllGather };

// The whole tensor that is reduced or gathered.
struct Shape {
  int64_t rows, width;
  int element_bytes;
};

constexpr int kSpareSms = 16;
constexpr int kMostChunks = 8;

// Round figures for H100s, eight to a machine. Rates are per microsecond.
constexpr int kSms = 132, kTileRows = 128, kTileColumns = 256;
constexpr double kFlopsPerSm = 4.8e6;
constexpr double kBytesWithinMachine = 300e3, kBytesBetweenMachines = 150e3;
constexpr double kLaunch = 5, kHop = 1;
// The unsharded weight is taken to be `width` by this many times `width`.
constexpr double kWeightAspect = 3;

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline double gemm_time(Pattern pattern, Shape shape, int ranks, int sms) {
  const int64_t shard = std::max<int64_t>(1, kWeightAspect * shape.width / ranks);
  const bool gathers = pattern == Pattern::kAllGather;
  const int64_t n = gathers ? shard : shape.width, k = gathers ? shape.width : shard;
  const int64_t tiles = ceil_div(shape.rows, kTileRows) * ceil_div(n, kTileColumns);
  return kLaunch + ceil_div(tiles, sms) * 2.0 * kTileRows * kTileColumns * k / kFlopsPerSm;
}

inline ccl::Link assumed_link(int ranks) {
  const double bandwidth = ranks <= 8 ? kBytesWithinMachine : kBytesBetweenMachines;
  return {kLaunch + 2 * (ranks - 1) * kHop, bandwidth};
}

inline double collective_time(Pattern pattern, Shape shape, int ranks, ccl::Link link,
                              bool chunked) {
  const int passes = pattern == Pattern::kAllReduce ? 2 : 1;
  // A chunk of an all-gather is a group of broadcasts, which loads the busiest link with all of it.
  const double share = chunked && pattern == Pattern::kAllGather ? 1 : (ranks - 1.0) / ranks;
  const double bytes = share * shape.rows * shape.width * shape.element_bytes;
  const double hops = std::max(link.latency - kLaunch, 0.0) / 2;
  return kLaunch + passes * (hops + bytes / link.bandwidth);
}

// One GEMM chunk and one collective run alone, and the others in pairs.
inline double total_time(Pattern pattern, Shape shape, int ranks, ccl::Link link, int chunks) {
  shape.rows = ceil_div(shape.rows, chunks);
  const double collective = collective_time(pattern, shape, ranks, link, chunks > 1);
  const double beside = gemm_time(pattern, shape, ranks, kSms - kSpareSms);
  return gemm_time(pattern, shape, ranks, kSms) + collective +
         (chunks - 1) * (kLaunch + std::max(beside, collective));
}

inline int best_chunks(Pattern pattern, Shape shape, int ranks, ccl::Link link = {}) {
  if (!link.is_measured()) link = assumed_link(ranks);
  int best = 1;
  for (int chunks = 2; ranks > 1 && chunks <= kMostChunks; chunks *= 2) {
    // The model is rough, so more chunks must gain 3%.
    const double to_beat = 0.97 * total_time(pattern, shape, ranks, link, best);
    if (total_time(pattern, shape, ranks, link, chunks) < to_beat) best = chunks;
  }
  return best;
}

}  // namespace byoc::chunk_model
