// The boundary between TVM and a region: argument checks, the caller's stream, and errors.
// It uses TVM-FFI's C interface alone, which compiles several times faster than its C++ one.
#pragma once

#include <tvm/ffi/c_api.h>

#include <initializer_list>

#include "byoc/host/named_call.h"

extern "C" void* TVMFFIEnvGetStream(int32_t device_type, int32_t device_id);

namespace byoc {

namespace dtype {
constexpr DLDataType float16{kDLFloat, 16, 1}, bfloat16{kDLBfloat, 16, 1}, float32{kDLFloat, 32, 1};
constexpr DLDataType float8_e4m3fn{kDLFloat8_e4m3fn, 8, 1}, float8_e5m2{kDLFloat8_e5m2, 8, 1};
constexpr DLDataType int8{kDLInt, 8, 1}, uint8{kDLUInt, 8, 1}, int32{kDLInt, 32, 1};
constexpr DLDataType int16{kDLInt, 16, 1}, uint16{kDLUInt, 16, 1}, uint32{kDLUInt, 32, 1};
constexpr DLDataType int64{kDLInt, 64, 1}, uint64{kDLUInt, 64, 1}, float64{kDLFloat, 64, 1};
constexpr DLDataType bool8{kDLBool, 8, 1};
}  // namespace dtype

class Call : public NamedCall {
 public:
  Call(const char* region, const TVMFFIAny* arguments, int count)
      : NamedCall(region), arguments_(arguments), count_(count) {}

  // Spare memory may follow them.
  void expect_arguments(int count, bool takes_spare = false) const {
    if (count != count_ && count + takes_spare != count_) {
      fail("TypeError", "expected " + std::to_string(count) + " arguments, outputs included, got " +
                            std::to_string(count_));
    }
  }

  int64_t integer(int argument) const {
    if (arguments_[argument].type_index != kTVMFFIInt) refuse(argument, "must be an integer");
    return arguments_[argument].v_int64;
  }

  int64_t dim(int argument, int axis) const {
    const DLTensor& found = tensor(argument);
    if (axis >= found.ndim)
      refuse(argument, "has too few dimensions: " + text(found.shape, found.ndim));
    return found.shape[axis];
  }

  // The argument's address, after checking all that a kernel relies on.
  void* data(int argument, DLDataType type, std::initializer_list<int64_t> shape) {
    const DLTensor& found = tensor(argument);
    if (found.dtype.code != type.code || found.dtype.bits != type.bits || found.dtype.lanes != 1) {
      refuse(argument, "must have dtype " + text(type) + ", not " + text(found.dtype));
    }
    bool same = found.ndim == static_cast<int>(shape.size());
    for (int axis = 0; same && axis < found.ndim; ++axis)
      same = found.shape[axis] == shape.begin()[axis];
    if (!same) {
      refuse(argument, "must have shape " + text(shape.begin(), shape.size()) + ", not " +
                           text(found.shape, found.ndim));
    }
    int64_t elements = 1;
    bool contiguous = true;
    for (int axis = found.ndim - 1; axis >= 0; elements *= found.shape[axis--]) {
      if (found.strides && found.shape[axis] != 1 && found.strides[axis] != elements)
        contiguous = false;
    }
    if (elements && !contiguous) {
      refuse(argument,
             "must be contiguous, but its strides are " + text(found.strides, found.ndim));
    }
    char* address = static_cast<char*>(found.data) + found.byte_offset;
    if (elements && reinterpret_cast<uintptr_t>(address) % 16) {
      refuse(argument, "must start at an address aligned to 16 bytes; pass a copy of it");
    }
    if (found.device.device_type != kDLCUDA) refuse(argument, "must be on a CUDA device");
    if (device_ >= 0 && found.device.device_id != device_) {
      refuse(argument, "is on cuda:" + std::to_string(found.device.device_id) +
                           ", but the arguments before it are on cuda:" + std::to_string(device_));
    }
    device_ = found.device.device_id;
    return address;
  }

  void* spare(int argument, int64_t bytes) {
    return argument < count_ ? data(argument, dtype::uint8, {bytes}) : nullptr;
  }

  // Ahead of the checks: that of the last argument. If that has none, the checks will refuse it.
  const Device* likely_device() const {
    const DLTensor* last = count_ ? as_tensor(count_ - 1) : nullptr;
    if (!last || last->device.device_type != kDLCUDA) return nullptr;
    return &Device::get(last->device.device_id);
  }

  const Device& device() const { return Device::get(device_); }
  CUstream stream() const { return static_cast<CUstream>(TVMFFIEnvGetStream(kDLCUDA, device_)); }

 private:
  [[noreturn, gnu::cold]] void refuse(int argument, const std::string& why) const {
    fail("ValueError", "argument " + std::to_string(argument) + " " + why);
  }

  const DLTensor* as_tensor(int argument) const {
    const TVMFFIAny& value = arguments_[argument];
    if (value.type_index == kTVMFFITensor) return TVMFFITensorGetDLTensorPtr(value.v_obj);
    if (value.type_index == kTVMFFIDLTensorPtr) return static_cast<const DLTensor*>(value.v_ptr);
    return nullptr;
  }

  const DLTensor& tensor(int argument) const {
    if (const DLTensor* found = as_tensor(argument)) return *found;
    fail("TypeError", "argument " + std::to_string(argument) + " must be a tensor");
  }

  static std::string text(const int64_t* values, size_t count) {
    std::string joined;
    for (size_t i = 0; i < count; ++i) joined += (i ? ", " : "") + std::to_string(values[i]);
    return "(" + joined + ")";
  }

  static std::string text(DLDataType type) {
    TVMFFIAny name{};
    if (TVMFFIDataTypeToString(&type, &name)) return "an unknown one";
    if (name.type_index == kTVMFFISmallStr) return std::string(name.v_bytes, name.small_str_len);
    const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(name.v_obj);
    std::string copy(bytes->data, bytes->size);
    TVMFFIObjectDecRef(name.v_obj);
    return copy;
  }

  const TVMFFIAny* arguments_;
  int count_;
  int device_ = -1;
};

inline int run_region(void (*body)(Call&), Call call) {
  try {
    body(call);
    return 0;
  } catch (const Error& error) {
    TVMFFIErrorSetRaisedFromCStr(error.kind, error.message.c_str());
  } catch (const std::exception& error) {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", error.what());
  }
  return -1;
}

}  // namespace byoc

// Exports the function body that follows as the packed function `name`.
#define BYOC_REGION(name)                                                     \
  BYOC_VARIANT(name);                                                         \
  extern "C" __attribute__((visibility("default"))) int __tvm_ffi_##name(     \
      void*, const TVMFFIAny* arguments, int32_t count, TVMFFIAny*) {         \
    return byoc::run_region(run_##name, byoc::Call(#name, arguments, count)); \
  }                                                                           \
  BYOC_VARIANT(name)
