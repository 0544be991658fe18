// What compiled code sees of a channel: NCCL collectives, side streams and staging memory.
// Every function here throws byoc::Error.
#pragma once

#include <dlpack/dlpack.h>
#include <tvm/ffi/c_api.h>

#include <cstdint>
#include <cstring>
#include <string>

#include "byoc/collective/link.h"
#include "byoc/host/driver.h"

namespace byoc::ccl {

// Raised by one whenever Op, Communicator or Runtime changes. So far Runtime has only grown at its
// end, so the runtime serves every version up to its own.
constexpr int64_t kAbiVersion = 2;

enum class Kind : int32_t {
  kAllGather,
  kAllReduce,
  kAllToAll,
  kBroadcast,
  kReduce,
  kReduceScatter,
  kSend,
  kRecv
};
enum class Reduction : int32_t { kNone, kSum, kProd, kMin, kMax, kAvg };

struct Op {
  Kind kind;
  Reduction reduction;
  int32_t peer;  // The root or the other end; -1 for kinds that have neither.
  DLDataType dtype;
  int64_t count;  // In one rank's piece, for all-gather, all-to-all and reduce-scatter.
  const void* send;
  void* recv;
  int32_t starts_group = 0;  // For agree(): this op is the first of a later launch().
  int32_t stage_send = 0;    // The group overwrites `send`, so a copy of it is sent.
};

class Communicator {
 public:
  virtual int rank() const = 0;
  virtual int count() const = 0;

  // Throws unless the other ranks are about to run the same ops. The first sight of a sequence
  // blocks on them; later ones cost a hash look-up. It may be called during graph capture.
  virtual void agree(const Op* ops, int size) = 0;
  // Enqueues independent ops as one NCCL group, watched by the time-out. Buffers are trusted. The
  // stream goes on only once every rank in the group is known to have launched the same.
  virtual void launch(const Op* ops, int size, CUstream stream) = 0;
  void run(const Op* ops, int size, CUstream stream) {
    agree(ops, size);
    launch(ops, size, stream);
  }

  // A pooled high-priority stream.
  virtual CUstream side_stream() = 0;
  // mark() notes the work now in `stream`; await() makes `stream` wait for it, and spends the mark.
  virtual CUevent mark(CUstream stream) = 0;
  virtual void await(CUstream stream, CUevent mark) = 0;
  void order(CUstream first, CUstream then) { await(then, mark(first)); }

  // Pooled device memory, allocated and released in stream order.
  virtual void* allocate(size_t bytes, CUstream stream) = 0;
  virtual void release(void* memory, CUstream stream) = 0;

 protected:
  ~Communicator() = default;
};

struct Runtime {
  Communicator& (*default_communicator)(int device);
  // From version 2. A null name stands for the default channel.
  Communicator& (*communicator)(const char* name, int device);
  Link (*link)(const char* name, int device, const Op& next, CUstream stream);
};

// Calls a registered function that maps an integer, and a text if there is one, to an integer.
inline int64_t call_global(const char* name, int64_t argument, const char* text = nullptr) {
  TVMFFIByteArray key{name, std::strlen(name)};
  TVMFFIObjectHandle function = nullptr;
  if (TVMFFIFunctionGetGlobal(&key, &function) != 0 || !function) {
    throw Error{"RuntimeError", "this library runs collectives: import byoc before calling it"};
  }
  TVMFFIAny inputs[2] = {}, output{};
  inputs[0].type_index = kTVMFFIInt;
  inputs[0].v_int64 = argument;
  inputs[1].type_index = kTVMFFIRawStr;
  inputs[1].v_c_str = text;
  int status = TVMFFIFunctionCall(function, inputs, text ? 2 : 1, &output);
  TVMFFIObjectDecRef(function);
  if (status == 0) return output.v_int64;
  TVMFFIObjectHandle raised = nullptr;
  TVMFFIErrorMoveFromRaised(&raised);
  Error error{"CollectiveError", std::string(name) + " was interrupted"};
  if (raised) {
    const TVMFFIErrorCell& cell = *TVMFFIErrorGetCellPtr(raised);
    error.message.assign(cell.message.data, cell.message.size);
    for (const char* kind : {"CollectiveUsageError", "CollectiveTimeoutError"}) {
      if (std::string(cell.kind.data, cell.kind.size) == kind) error.kind = kind;
    }
    TVMFFIObjectDecRef(raised);
  }
  throw error;
}

inline const Runtime& runtime() {
  static const auto* const table =
      reinterpret_cast<const Runtime*>(call_global("byoc.runtime.table", kAbiVersion));
  return *table;
}

// The default channel's communicator. Only the call that connects it enters Python.
inline Communicator& default_communicator(int device) {
  return runtime().default_communicator(device);
}

// Likewise for the channel that `byoc.runtime.set_channel` gave this name.
inline Communicator& named_communicator(const char* name, int device) {
  return runtime().communicator(name, device);
}

// The channel's link. Every rank asks at the same point, where `next` is about to run. The first
// time, that blocks, and may measure on `stream`, unless any rank is capturing a graph.
inline Link link_of(const char* name, int device, const Op& next, CUstream stream) {
  return runtime().link(name, device, next, stream);
}

}  // namespace byoc::ccl
