// The host side of a top-k and of a counting sort.
#pragma once

#include <algorithm>

#include "byoc/host/plain_launch.h"
#include "byoc/routing/params.h"

namespace byoc {
namespace {

inline void launch_top_k(const Call& call, PlainKernel& kernel, routing::TopKParams p) {
  const int64_t blocks = (p.rows + routing::kRowsOfABlock - 1) / routing::kRowsOfABlock;
  if (blocks > INT32_MAX) call.fail("ValueError", "it needs more blocks than a grid holds");
  void* arguments[] = {&p};
  if (blocks) kernel.launch(call, blocks, 32 * routing::kRowsOfABlock, 1, arguments);
}

// `results` are the pointers of which the kernel's `Results` is made.
inline void launch_counting_sort(const Call& call, PlainKernel& kernel, const void* keys,
                                 int64_t count, int bins, const void** results) {
  if (count > INT32_MAX - (1 << 24)) call.fail("ValueError", "there are too many keys to sort");
  const int widest = std::clamp<int64_t>(count, bins, routing::kMostSortThreads);
  const int threads = (widest + 31) / 32 * 32;
  // No keys still have counts. Each block reads all keys, so one wave of blocks is the most.
  const int rounds = std::max<int>((count + threads - 1) / threads, 1);
  const int each = (rounds - 1) / call.device().sm_count + 1;
  routing::SortParams p{keys, int(count), each * threads};
  void* arguments[] = {&p, results};
  kernel.launch(call, (rounds - 1) / each + 1, threads, 1, arguments);
}

}  // namespace
}  // namespace byoc
