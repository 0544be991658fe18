// Turns ops into one NCCL group, with staging around it for what NCCL cannot do in place.
#pragma once

#include "kernel_launch.h"
#include "nccl_library.h"
#include "pools.h"
#include "signature.h"

namespace byoc::ccl {

inline void copy_on_device(void* to, const void* from, size_t bytes, CUstream stream) {
  if (bytes == 0 || to == from) return;
  BYOC_CUDA(cuMemcpyDtoDAsync, CUdeviceptr(to), CUdeviceptr(from), bytes, stream);
}

// NCCL has no 16-bit integers, and its integer average overflows in the sum.
inline bool needs_widening(const Op& op) {
  if (op.reduction == Reduction::kNone || (op.dtype.code != kDLInt && op.dtype.code != kDLUInt)) {
    return false;
  }
  return op.dtype.bits == 16 || (op.reduction == Reduction::kAvg && op.dtype.bits < 64);
}

struct Group {
  const Device& device;
  Pools& pools;
  nccl::Comm comm;
  int rank, count;
  CUstream stream;

  void launch(const Op* ops, int size) const {
    if (std::none_of(ops, ops + size, needs_staging)) return issue_all(ops, size);
    std::vector<Op> staged(ops, ops + size);
    for (Op& op : staged) {
      if (needs_staging(op)) stage(op);
    }
    issue_all(staged.data(), size);
    for (int at = 0; at < size; ++at) {
      if (needs_staging(ops[at])) unstage(ops[at], staged[at]);
    }
  }

 private:
  static bool needs_staging(const Op& op) {
    bool in_place_all_to_all = op.kind == Kind::kAllToAll && op.send == op.recv;
    return op.count > 0 && (op.stage_send || in_place_all_to_all || needs_widening(op));
  }

  static size_t piece_bytes(const Op& op) {
    return op.count * (op.dtype.bits / 8) * op.dtype.lanes;
  }

  void stage(Op& op) const {
    int pieces = op.kind == Kind::kAllToAll || op.kind == Kind::kReduceScatter ? count : 1;
    const Op given = op;
    if (needs_widening(given)) op.dtype.bits = given.dtype.bits == 32 ? 64 : 32;
    char* staging = static_cast<char*>(pools.allocate(piece_bytes(op) * pieces, stream));
    op.send = staging;
    if (!needs_widening(given)) {
      return copy_on_device(staging, given.send, piece_bytes(op) * pieces, stream);
    }
    op.recv = staging + (op.kind == Kind::kReduceScatter ? rank * piece_bytes(op) : 0);
    Kernels::on(device).resize({staging, given.send, op.count * pieces, op.dtype.bits,
                                given.dtype.bits, op.dtype.code == kDLInt},
                               stream);
  }

  void unstage(const Op& given, const Op& staged) const {
    if (needs_widening(given) && (given.kind != Kind::kReduce || given.peer == rank)) {
      Kernels::on(device).resize(
          {given.recv, staged.recv, given.count, given.dtype.bits, staged.dtype.bits, false},
          stream);
    }
    pools.release(const_cast<void*>(staged.send), stream);
  }

  // NCCL pairs the transfers between two ranks in order, and an all-to-all is made of transfers.
  // Only the collectives have the same order on every rank, so they go first.
  void issue_all(const Op* ops, int size) const {
    nccl::group([&] {
      for (bool pairwise : {false, true}) {
        for (const Op* op = ops; op != ops + size; ++op) {
          if (is_pairwise(op->kind) == pairwise) issue(*op);
        }
      }
    });
  }

  void issue(const Op& op) const {
    if (op.count == 0) return;
    size_t bytes = piece_bytes(op);
    auto type = [&] { return nccl::type_code(op.dtype); };
    // NCCL before 2.29.7 leaves the last elements of one rank's average unwritten.
    auto how = [&] { return nccl::reduction_code(count == 1 ? Reduction::kSum : op.reduction); };
    switch (op.kind) {
      case Kind::kAllGather:
        return BYOC_NCCL(AllGather, op.send, op.recv, bytes, nccl::kBytes, comm, stream);
      case Kind::kAllReduce:
        return BYOC_NCCL(AllReduce, op.send, op.recv, op.count, type(), how(), comm, stream);
      case Kind::kBroadcast:
        return BYOC_NCCL(Broadcast, op.peer == rank ? op.send : op.recv, op.recv, bytes,
                         nccl::kBytes, op.peer, comm, stream);
      case Kind::kReduce:
        return BYOC_NCCL(Reduce, op.send, op.recv, op.count, type(), how(), op.peer, comm, stream);
      case Kind::kReduceScatter:
        return BYOC_NCCL(ReduceScatter, op.send, op.recv, op.count, type(), how(), comm, stream);
      case Kind::kSend:
        return BYOC_NCCL(Send, op.send, bytes, nccl::kBytes, op.peer, comm, stream);
      case Kind::kRecv:
        return BYOC_NCCL(Recv, op.recv, bytes, nccl::kBytes, op.peer, comm, stream);
      case Kind::kAllToAll:
        for (int peer = 0; peer < count; ++peer) {
          const char* send = static_cast<const char*>(op.send) + peer * bytes;
          char* recv = static_cast<char*>(op.recv) + peer * bytes;
          BYOC_NCCL(Send, send, bytes, nccl::kBytes, peer, comm, stream);
          BYOC_NCCL(Recv, recv, bytes, nccl::kBytes, peer, comm, stream);
        }
    }
  }
};

}  // namespace byoc::ccl
