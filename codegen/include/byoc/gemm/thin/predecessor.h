// Proves that no running kernel writes a launch's weights, so it may read them before it waits.
//
// Only the kernel directly in front can still be running, since that one lets the next start only
// after its own wait. A stream does not tell which kernel that is, but a graph's capture does.
#pragma once

#include "byoc/gemm/problem.h"

namespace byoc {
namespace {

struct Bytes {
  uintptr_t begin = 0, end = 0;

  Bytes() = default;
  Bytes(const void* data, int64_t count) : begin(uintptr_t(data)), end(begin + count) {}
  bool overlaps(const Bytes& other) const { return begin < other.end && other.begin < end; }
};

// The one node that a stream's next launch will follow, if it is being captured.
struct LastNode {
  cuuint64_t capture = 0;
  CUgraphNode node = nullptr;

  static LastNode of(CUstream stream) {
    LastNode last;
    CUstreamCaptureStatus status;
    const CUgraphNode* nodes;
    const CUgraphEdgeData* edges;
    size_t count;
    const CUresult result = BYOC_DRIVER(cuStreamGetCaptureInfo_v3)(stream, &status, &last.capture,
                                                                   nullptr, &nodes, &edges, &count);
    if (result == CUDA_SUCCESS && status == CU_STREAM_CAPTURE_STATUS_ACTIVE && count == 1) {
      last.node = nodes[0];
    }
    return last;
  }
};

// This thread's latest launch of the kernel for a few rows.
struct Predecessor {
  LastNode place;
  Bytes written[kMaxWeights];

  static Predecessor& latest() {
    static thread_local Predecessor predecessor;
    return predecessor;
  }

  bool is(const LastNode& last) const {
    return last.node && last.node == place.node && last.capture == place.capture;
  }

  bool writes(const Bytes& bytes) const {
    return std::any_of(written, written + kMaxWeights, [&](auto& w) { return w.overlaps(bytes); });
  }
};

}  // namespace
}  // namespace byoc
