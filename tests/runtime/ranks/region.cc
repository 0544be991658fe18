// Uses the default channel as compiled code does: an in-place all-reduce on a side stream.
#include <tvm/ffi/extra/c_env_api.h>

#include "byoc/collective.h"

extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_all_reduce(void*, const TVMFFIAny* arguments, int32_t,
                                                       TVMFFIAny*) {
  using namespace byoc::ccl;
  DLTensor* tensor = TVMFFITensorGetDLTensorPtr(arguments[0].v_obj);
  try {
    Communicator& channel = default_communicator(tensor->device.device_id);
    auto stream = static_cast<CUstream>(TVMFFIEnvGetStream(kDLCUDA, tensor->device.device_id));
    void* data = static_cast<char*>(tensor->data) + tensor->byte_offset;
    Op op{Kind::kAllReduce, Reduction::kSum, -1, tensor->dtype, tensor->shape[0], data, data};
    CUstream side = channel.side_stream();
    channel.agree(&op, 1);
    channel.order(stream, side);
    channel.launch(&op, 1, side);
    channel.order(side, stream);
    return 0;
  } catch (const byoc::Error& error) {
    TVMFFIErrorSetRaisedFromCStr(error.kind, error.message.c_str());
    return -1;
  }
}

// As a library does that was built for version 1, whose table has one entry.
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_first_version_all_reduce(void*,
                                                                     const TVMFFIAny* arguments,
                                                                     int32_t, TVMFFIAny*) {
  using namespace byoc::ccl;
  using Entry = Communicator& (*)(int device);
  DLTensor* tensor = TVMFFITensorGetDLTensorPtr(arguments[0].v_obj);
  const int device = tensor->device.device_id;
  void* data = static_cast<char*>(tensor->data) + tensor->byte_offset;
  const Op op{Kind::kAllReduce, Reduction::kSum, -1, tensor->dtype, tensor->shape[0], data, data};
  const Entry connect = *reinterpret_cast<const Entry*>(call_global("byoc.runtime.table", 1));
  connect(device).run(&op, 1, static_cast<CUstream>(TVMFFIEnvGetStream(kDLCUDA, device)));
  return 0;
}

// What a joined matmul learns of the channel named `measured`, for a tensor and a stream.
extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_bandwidth(void*, const TVMFFIAny* arguments, int32_t,
                                                      TVMFFIAny* result) {
  using namespace byoc::ccl;
  DLTensor* tensor = TVMFFITensorGetDLTensorPtr(arguments[0].v_obj);
  const Op op{Kind::kAllReduce, Reduction::kSum, -1, tensor->dtype, tensor->shape[0]};
  const auto stream = reinterpret_cast<CUstream>(arguments[1].v_int64);
  result->type_index = kTVMFFIFloat;
  result->v_float64 = link_of("measured", tensor->device.device_id, op, stream).bandwidth;
  return 0;
}
