// Device memory for the calls on streams other than the default one.
//
// A block serves one stream for all its life, whose order alone makes it safe to use again. It
// leaves the pool only for cudaFree, which waits for the card. A block is a tensor that TVM
// allocated, and is in use while a view refers to it. So nothing here runs when a result is
// dropped, by when its stream may be destroyed and this library unloaded.
#pragma once

#include <tvm/ffi/container/tensor.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <tuple>
#include <vector>

#include "byoc/host/driver.h"

namespace byoc {
namespace {

namespace ffi = tvm::ffi;

// A stream, or its part in one capture. A handle may come again; an id does not.
struct Owner {
  int device;
  CUstream stream;
  bool is_capture;
  unsigned long long id;

  bool operator<(const Owner& other) const {
    return std::tie(device, stream, is_capture, id) <
           std::tie(other.device, other.stream, other.is_capture, other.id);
  }
};

// Blocks that have left the pool. They are freed with this, outside the pool's lock.
struct Dropped {
  std::vector<ffi::Tensor> blocks;

  ~Dropped() {
    if (blocks.empty()) return;
    RelaxedCapture relaxed;
    blocks.clear();
  }
};

// All libraries of a process share one. Change this name whenever its layout changes.
constexpr char kStreamPoolName[] = "byoc.stream_pool.1";

class StreamPool {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr auto kUnusedFor = std::chrono::seconds(5);

  // A block of `owner` that nothing refers to.
  std::optional<ffi::Tensor> reuse(const Owner& owner, int64_t bytes, Clock::time_point now) {
    std::lock_guard<std::mutex> lock(mutex_);
    std::deque<Block>& blocks = shelves_[owner][bytes];
    for (size_t left = std::min(blocks.size(), kAtOnce); left; --left) {
      blocks.push_back(std::move(blocks.front()));
      blocks.pop_front();
      if (!blocks.back().memory.unique()) continue;
      std::atomic_thread_fence(std::memory_order_acquire);
      blocks.back().used = now;
      return blocks.back().memory;
    }
    return std::nullopt;
  }

  void add(const Owner& owner, const ffi::Tensor& memory, Clock::time_point now) {
    std::lock_guard<std::mutex> lock(mutex_);
    shelves_[owner][memory.numel()].push_back({memory, now});
  }

  // The capture's blocks stay for as long as anything else refers to `token`.
  // False if it has a token already.
  bool tie(const Owner& capture, const ffi::ObjectRef& token) {
    std::lock_guard<std::mutex> lock(mutex_);
    return graphs_.emplace(capture, token).second;
  }

  void drop_ended_graphs(Dropped& dropped) {
    std::lock_guard<std::mutex> lock(mutex_);
    const size_t before = graphs_.size();
    for (auto graph = graphs_.begin(); graph != graphs_.end();) {
      if (!graph->second.unique()) {
        ++graph;
        continue;
      }
      drop(shelves_[graph->first], Clock::time_point::max(), dropped);
      shelves_.erase(graph->first);
      graph = graphs_.erase(graph);
    }
    if (graphs_.size() < before) drop_strays(strays_.size(), dropped);
  }

  // Before `stream` gets a new block: those of the stream that had its handle, and old ones.
  void drop_stale(const Owner& stream, Clock::time_point now, Dropped& dropped) {
    std::lock_guard<std::mutex> lock(mutex_);
    drop_strays(kAtOnce, dropped);
    // Every thread's own default stream has the same handle.
    if (stream.stream != CU_STREAM_PER_THREAD) {
      auto earlier = shelves_.lower_bound({stream.device, stream.stream, false, 0});
      const auto end = shelves_.lower_bound({stream.device, stream.stream, true, 0});
      while (earlier != end) {
        if (earlier->first.id == stream.id) {
          ++earlier;
          continue;
        }
        drop(earlier->second, Clock::time_point::max(), dropped);
        earlier = shelves_.erase(earlier);
      }
    }
    if (now - swept_ < kUnusedFor / 5) return;
    swept_ = now;
    drop_of_streams(now - kUnusedFor, dropped);
  }

  // All but those of living graphs.
  void drop_all(Dropped& dropped) {
    drop_ended_graphs(dropped);
    std::lock_guard<std::mutex> lock(mutex_);
    drop_of_streams(Clock::time_point::max(), dropped);
  }

 private:
  // Blocks are looked at in turns, so a caller who keeps many results does not pay for all.
  static constexpr size_t kAtOnce = 16;

  struct Block {
    ffi::Tensor memory;
    Clock::time_point used;
  };
  using Shelf = std::map<int64_t, std::deque<Block>>;  // by size

  // The pool keeps the last reference, since a cudaFree elsewhere might spoil a capture.
  void drop(ffi::Tensor memory, Dropped& dropped) {
    if (memory.unique()) return dropped.blocks.push_back(std::move(memory));
    strays_.push_back(std::move(memory));
  }

  void drop(Shelf& shelf, Clock::time_point used_before, Dropped& dropped) {
    const auto is_recent = [&](const Block& block) { return block.used >= used_before; };
    for (auto sized = shelf.begin(); sized != shelf.end();) {
      std::deque<Block>& blocks = sized->second;
      const auto old = std::partition(blocks.begin(), blocks.end(), is_recent);
      for (auto block = old; block != blocks.end(); ++block)
        drop(std::move(block->memory), dropped);
      blocks.erase(old, blocks.end());
      sized = blocks.empty() ? shelf.erase(sized) : std::next(sized);
    }
  }

  void drop_strays(size_t most, Dropped& dropped) {
    for (size_t left = std::min(strays_.size(), most); left; --left) {
      drop(std::move(strays_.front()), dropped);
      strays_.pop_front();
    }
  }

  void drop_of_streams(Clock::time_point used_before, Dropped& dropped) {
    drop_strays(strays_.size(), dropped);
    for (auto shelf = shelves_.begin(); shelf != shelves_.end();) {
      if (!shelf->first.is_capture) drop(shelf->second, used_before, dropped);
      shelf = shelf->second.empty() ? shelves_.erase(shelf) : std::next(shelf);
    }
  }

  std::mutex mutex_;
  std::map<Owner, Shelf> shelves_;
  std::map<Owner, ffi::ObjectRef> graphs_;
  std::deque<ffi::Tensor> strays_;  // dropped while in use
  Clock::time_point swept_;
};

}  // namespace
}  // namespace byoc
