// A region's collectives: checked against their channel, then launched as one NCCL group.
#pragma once

#include <list>
#include <tuple>
#include <vector>

#include "byoc/collective.h"
#include "byoc/host/entry.h"

namespace byoc {
namespace {

struct Buffer {
  const void* data = nullptr;
  int64_t count = 0;

  char* bytes() const { return static_cast<char*>(const_cast<void*>(data)); }
};

// A channel, as one call of a region sees it. Without a name it is the default one.
class Ranks {
 public:
  explicit Ranks(const Call& call, const char* name = nullptr)
      : device(call.device()),
        channel(ccl::named_communicator(name, device.index)),
        rank(channel.rank()),
        count(channel.count()),
        stream(call.stream()),
        name_(name),
        call_(call),
        scope_(device) {}

  [[noreturn, gnu::cold]] void refuse(const std::string& why) const {
    call_.fail("CollectiveUsageError", why);
  }

  void expect_count(const char* kind, int expected) const {
    if (expected == count) return;
    refuse(kind + (" was built for " + std::to_string(expected)) + " ranks, but the channel has " +
           std::to_string(count));
  }

  void expect_even_split(const char* kind, int64_t extent) const {
    if (extent % count == 0) return;
    refuse(kind + (" cannot split an axis of " + std::to_string(extent)) + " among " +
           std::to_string(count) + " ranks");
  }

  void expect_elements(const Buffer& buffer, int64_t expected) const {
    if (buffer.count == expected) return;
    refuse("a collective needs a tensor of " + std::to_string(expected) + " elements, not " +
           std::to_string(buffer.count));
  }

  int checked(const char* kind, int peer) const {
    if (peer < count) return peer;
    refuse(kind + (" names rank " + std::to_string(peer)) + ", but the ranks are 0 to " +
           std::to_string(count - 1));
  }

  int shifted(int64_t steps) const { return ((rank + steps) % count + count) % count; }

  ccl::Link link(const ccl::Op& next) const {
    return ccl::link_of(name_, device.index, next, stream);
  }

  const Device& device;
  ccl::Communicator& channel;
  const int rank, count;
  const CUstream stream;

 private:
  const char* const name_;
  const Call& call_;
  DeviceScope scope_;
};

// Pooled memory, which goes back behind the work that is then in the caller's stream.
class Staging {
 public:
  Staging(const Ranks& ranks, size_t bytes)
      : data(static_cast<char*>(ranks.channel.allocate(bytes, ranks.stream))), ranks_(ranks) {}
  Staging(const Staging&) = delete;
  ~Staging() {
    try {
      ranks_.channel.release(data, ranks_.stream);
    } catch (const Error&) {
      // The channel has ended, which the call in progress or the next one reports.
    }
  }

  char* const data;

 private:
  const Ranks& ranks_;
};

class CollectiveGroup {
 public:
  explicit CollectiveGroup(const Ranks& ranks) : ranks_(ranks) {}

  void add(ccl::Kind kind, ccl::Reduction reduction, int peer, DLDataType dtype, Buffer send,
           Buffer recv) {
    using ccl::Kind;
    int64_t count = kind == Kind::kRecv ? recv.count : send.count;
    if (kind == Kind::kAllToAll || kind == Kind::kReduceScatter) count /= ranks_.count;
    if (kind != Kind::kSend) {
      const bool every_piece = kind == Kind::kAllGather || kind == Kind::kAllToAll;
      ranks_.expect_elements(recv, count * (every_piece ? ranks_.count : 1));
    }
    if (kind == Kind::kReduce && peer != ranks_.rank && count > 0) {
      BYOC_CUDA(cuMemsetD8Async, CUdeviceptr(recv.data), 0, count * dtype.bits / 8, ranks_.stream);
    }
    ops_.push_back({kind, reduction, peer, dtype, count, send.data, recv.bytes()});
  }

  // `send` is `lines` lines, and each of them holds a part of every rank's piece.
  void scatter(int root, DLDataType dtype, int64_t lines, Buffer send, Buffer recv) {
    ranks_.expect_elements(recv, send.count / ranks_.count);
    if (ranks_.rank == root) {
      const size_t piece_bytes = recv.count * dtype.bits / 8;
      const char* pieces =
          lines > 1 && piece_bytes ? packed(send, lines, piece_bytes) : send.bytes();
      for (int peer = 0; peer < ranks_.count; ++peer) {
        const Buffer piece{pieces + peer * piece_bytes, recv.count};
        add(ccl::Kind::kSend, ccl::Reduction::kNone, peer, dtype, piece, {});
      }
    }
    add(ccl::Kind::kRecv, ccl::Reduction::kNone, root, dtype, {}, recv);
  }

  void run() {
    if (own_transfers(ccl::Kind::kSend) != own_transfers(ccl::Kind::kRecv)) {
      ranks_.refuse("what rank " + std::to_string(ranks_.rank) +
                    " sends to itself differs from what it receives from itself");
    }
    ranks_.channel.run(ops_.data(), ops_.size(), ranks_.stream);
  }

 private:
  const char* packed(Buffer send, int64_t lines, size_t piece_bytes) {
    char* pieces = staging_.emplace_back(ranks_, piece_bytes * ranks_.count).data;
    const size_t width = piece_bytes / lines;
    for (int peer = 0; peer < ranks_.count; ++peer) {
      pack_lines(pieces + peer * piece_bytes, send.bytes() + peer * width, lines, width);
    }
    return pieces;
  }

  // Unlike the 2-D copy, the 3-D one takes every pitch up to the device's limit.
  void pack_lines(char* to, const char* from, int64_t lines, size_t width) const {
    const size_t pitch = width * ranks_.count;
    if (pitch > size_t(ranks_.device.largest_pitch)) {
      for (int64_t line = 0; line < lines; ++line) {
        BYOC_CUDA(cuMemcpyDtoDAsync, CUdeviceptr(to + line * width),
                  CUdeviceptr(from + line * pitch), width, ranks_.stream);
      }
      return;
    }
    CUDA_MEMCPY3D copy{};
    copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
    copy.srcDevice = CUdeviceptr(from);
    copy.dstDevice = CUdeviceptr(to);
    copy.srcPitch = pitch;
    copy.WidthInBytes = copy.dstPitch = width;
    copy.Height = copy.srcHeight = copy.dstHeight = lines;
    copy.Depth = 1;
    BYOC_CUDA(cuMemcpy3DAsync, &copy, ranks_.stream);
  }

  std::vector<std::tuple<int64_t, int, int>> own_transfers(ccl::Kind kind) const {
    std::vector<std::tuple<int64_t, int, int>> found;
    for (const ccl::Op& op : ops_) {
      if (op.kind == kind && op.peer == ranks_.rank) {
        found.emplace_back(op.count, op.dtype.code, op.dtype.bits);
      }
    }
    return found;
  }

  const Ranks& ranks_;
  std::vector<ccl::Op> ops_;
  std::list<Staging> staging_;
};

}  // namespace
}  // namespace byoc
