// What a library's bytecode calls so that each thread can run it on a stream of its own.
// TVM's memory pool knows nothing of streams, so it serves the default stream alone.
#pragma once

#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include "byoc/host/cards.h"
#include "byoc/host/stream_pool.h"

#define BYOC_TVM(name)                                                                       \
  ([]() -> const ffi::Function& {                                                            \
    static const auto* function = new ffi::Function(ffi::Function::GetGlobalRequired(name)); \
    return *function;                                                                        \
  }())

namespace byoc {
namespace {

constexpr DLDataType kByte{kDLUInt, 8, 1};
constexpr int64_t kPageBytes = 4096;

// TVM keeps the address, so the pool outlives the library that made it. Libraries load in turn.
StreamPool& pool = *[] {
  const TVMFFIByteArray name{kStreamPoolName, sizeof(kStreamPoolName) - 1};
  if (!TVMFFIGetTypeAttrColumn(&name)) {
    const TVMFFIAny made = ffi::AnyView(static_cast<void*>(new StreamPool)).CopyToTVMFFIAny();
    TVM_FFI_CHECK_SAFE_CALL(TVMFFITypeRegisterAttr(kTVMFFITensor, &name, &made));
  }
  const TVMFFITypeAttrColumn* column = TVMFFIGetTypeAttrColumn(&name);
  return static_cast<StreamPool*>(column->data[kTVMFFITensor - column->begin_index].v_ptr);
}();

// Null for the default one, and off the GPU.
CUstream own_stream(DLDevice device) {
  if (device.device_type != kDLCUDA) return nullptr;
  const auto stream = static_cast<CUstream>(TVMFFIEnvGetStream(kDLCUDA, device.device_id));
  return stream == CU_STREAM_LEGACY ? nullptr : stream;
}

// `graph` is set if the stream is being captured.
Owner owner_of(int device, CUstream stream, CUgraph& graph) {
  // cuda.h gives this name other parameters in each version of the toolkit.
  using Query = CUresult(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, void*, void*);
  static auto* const query = reinterpret_cast<Query*>(driver_symbol("cuStreamGetCaptureInfo_v2"));
  CUstreamCaptureStatus status;
  cuuint64_t capture;
  check_driver(query(stream, &status, &capture, &graph, nullptr, nullptr),
               "cuStreamGetCaptureInfo");
  if (status == CU_STREAM_CAPTURE_STATUS_ACTIVE) return {device, stream, true, capture};
  if (status != CU_STREAM_CAPTURE_STATUS_NONE) {
    throw Error{"RuntimeError", "the stream's capture has failed"};
  }
  Owner owner{device, stream, false};
  RelaxedCapture relaxed;  // another thread may be capturing
  BYOC_CUDA(cuStreamGetId, stream, &owner.id);
  return owner;
}

// Every replay uses the blocks that the capture did, so they stay until the graph is gone.
void tie_to_graph(const Owner& capture, CUgraph graph) {
  const auto token = BYOC_TVM("ffi.Shape")().cast<ffi::ObjectRef>();
  if (!pool.tie(capture, token)) return;
  void* const handle = ffi::AnyView(token).CopyToTVMFFIAny().v_obj;
  CUuserObject object;
  BYOC_CUDA(cuUserObjectCreate, &object, handle, reinterpret_cast<CUhostFn>(TVMFFIObjectDecRef), 1,
            CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  TVMFFIObjectIncRef(handle);
  BYOC_CUDA(cuGraphRetainUserObject, graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE);
}

// If the card is full, both pools give back what they can.
template <class Allocate>
auto with_room(Allocate allocate) {
  try {
    return allocate();
  } catch (const ffi::Error&) {
    Dropped dropped;
    pool.drop_all(dropped);
  }
  RelaxedCapture relaxed;
  BYOC_TVM("vm.builtin.memory_manager.clear")();
  return allocate();
}

// From cudaMalloc, and for cudaFree.
ffi::Tensor new_block(DLDevice device, int64_t bytes) {
  RelaxedCapture relaxed;
  return with_room([&] {
    const ffi::Function& empty = BYOC_TVM("runtime.TVMTensorAllocWithScope");
    return empty(ffi::Shape{bytes}, kByte, device, nullptr).cast<ffi::Tensor>();
  });
}

// A virtual machine's constants come from TVM's pool, and are copied on the default stream. So they
// must have arrived before another stream reads them, and must stay until it has: the machine gets
// a block, which it frees ahead of them.
void guard_constants(ffi::ModuleObj& machine, const ffi::String& function, DLDevice device) {
  constexpr char kGuard[] = "byoc_constants_guard";
  if (auto guard = machine.GetFunction(kGuard); guard.has_value() && *guard != nullptr) return;
  RelaxedCapture relaxed;
  BYOC_CUDA(cuStreamSynchronize, nullptr);
  machine.GetFunction("save_function").value()(function, kGuard, false, new_block(device, 1));
}

// TVM makes the error, since it may outlive this library.
template <class Work>
auto raising(Work work) try {
  return work();
} catch (const Error& error) {
  TVMFFIErrorSetRaisedFromCStr(error.kind, error.message.c_str());
  throw ffi::details::MoveFromSafeCallRaised();
}

// The first step of `function`. `constant` is any of the machine's, and tells its device.
void enter(void* machine, ffi::TensorView constant, ffi::String target, ffi::String function) {
  const DLDevice place = constant.device();
  if (place.device_type != kDLCUDA) return;
  raising([&] {
    const Device& device = Device::get(place.device_id);
    pick_arch(target.c_str(), device);
    if (CUstream stream = own_stream(place)) {
      DeviceScope scope(device);
      CUgraph graph;
      if (owner_of(device.index, stream, graph).is_capture) return;
      guard_constants(*static_cast<ffi::ModuleObj*>(machine), function, place);
    }
    Dropped dropped;
    pool.drop_ended_graphs(dropped);
  });
}

// At least `size[0]` bytes, for use on the caller's stream.
ffi::Any allocate_storage(void* machine, ffi::TensorView constant, ffi::Shape size) {
  return raising([&]() -> ffi::Any {
    const DLDevice place = constant.device();
    const CUstream stream = own_stream(place);
    if (!stream) {
      return with_room(
          [&] { return BYOC_TVM("vm.builtin.alloc_storage")(machine, size, 0, kByte, "global"); });
    }
    DeviceScope scope(Device::get(place.device_id));
    CUgraph graph;
    const Owner owner = owner_of(place.device_id, stream, graph);
    const int64_t bytes =
        (std::max<int64_t>(size[0], 1) - 1) / kPageBytes * kPageBytes + kPageBytes;
    const auto now = StreamPool::Clock::now();
    if (std::optional<ffi::Tensor> block = pool.reuse(owner, bytes, now)) return *block;
    if (owner.is_capture) {
      tie_to_graph(owner, graph);
    } else {
      Dropped dropped;
      pool.drop_stale(owner, now, dropped);
    }
    const ffi::Tensor block = new_block(place, bytes);
    pool.add(owner, block, now);
    return block;
  });
}

// `storage` is a block, or one of TVM's.
ffi::Any allocate_tensor(ffi::AnyView storage, int64_t offset, ffi::Shape shape, DLDataType dtype) {
  if (storage.type_index() == kTVMFFITensor) {
    return BYOC_TVM("runtime.TVMTensorCreateView")(storage, shape, dtype, offset);
  }
  return BYOC_TVM("vm.builtin.alloc_tensor")(storage, offset, shape, dtype);
}

}  // namespace
}  // namespace byoc

TVM_FFI_DLL_EXPORT_TYPED_FUNC(byoc_enter, byoc::enter);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(byoc_allocate_storage, byoc::allocate_storage);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(byoc_allocate_tensor, byoc::allocate_tensor);
