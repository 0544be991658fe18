// How threads share the decoding of one weight's part of a stage.
#pragma once

#include "byoc/gemm/packed/words.cuh"

namespace byoc::packed {

// Calls `use` with a value of the weight that has this number.
template <class First, class... Others, class Use>
BYOC_DEVICE void with_weight(int number, Use use) {
  if constexpr (sizeof...(Others) > 0) {
    if (number > 0) return with_weight<Others...>(number - 1, use);
  }
  use(First{});
}

// A thread's runs of `Lines` lines, one in each pass. A line past the end repeats the last.
template <class Weight, int Lines, int Threads, bool BesideWgmma>
class Share {
  using Run = typename Weight::Run;
  static constexpr int kAlong = kDepthBytes / sizeof(Run), kCount = Lines * kAlong;

  unsigned first_line_, thread_;

  BYOC_DEVICE unsigned item(int pass) const { return (pass * Threads + thread_) % kCount; }
  BYOC_DEVICE unsigned down(int pass) const {
    return Weight::kAcrossLines ? item(pass) % Lines : item(pass) / kAlong;
  }
  BYOC_DEVICE unsigned along(int pass) const {
    return Weight::kAcrossLines ? item(pass) / Lines : item(pass) % kAlong;
  }
  BYOC_DEVICE unsigned line(int pass) const {
    return min(first_line_ + down(pass), Weight::kLines - 1u);
  }
  BYOC_DEVICE unsigned run(int pass, int depth_tile) const {
    return min(depth_tile * kAlong + along(pass), Weight::kRuns - 1u);
  }

 public:
  using Raw = typename Weight::Raw;
  static constexpr int kPasses = (kCount + Threads - 1) / Threads;
  static constexpr int kWords = kPasses * sizeof(Raw) / 4;

  BYOC_DEVICE Share(int first_line, int thread) : first_line_(first_line), thread_(thread) {}

  BYOC_DEVICE Raw fetch(const Tensors& t, int pass, int depth_tile) const {
    return Weight::template fetch<BesideWgmma>(t, line(pass), run(pass, depth_tile));
  }

  // `put(offset, word)` stores a part of the run in a swizzled, K-major panel. Past K, it is zero.
  template <class Put>
  BYOC_DEVICE void decode(const Tensors& t, int pass, int depth_tile, const Raw& raw,
                          Put put) const {
    if (kCount % Threads && pass * Threads + thread_ >= kCount) return;
    Run values = Weight::template decode<BesideWgmma>(t, line(pass), run(pass, depth_tile), raw);
    if (Weight::kRuns % kAlong && depth_tile * kAlong + along(pass) >= Weight::kRuns) values = {};
#pragma unroll
    for (int i = 0; i < Run::kWords; ++i) {
      const unsigned byte = along(pass) * sizeof(Run) + i * 16;
      put(down(pass) * kDepthBytes + (byte ^ down(pass) % 8 * 16), values.words[i]);
    }
  }
};

}  // namespace byoc::packed
