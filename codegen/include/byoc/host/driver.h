// The CUDA driver, opened at first use, so that a built library links against no CUDA library.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <atomic>
#include <mutex>
#include <string>

// Declares `symbol`, holding the bytes of `file`.
#define BYOC_EMBED(symbol, file)                                                            \
  asm(".pushsection .rodata\n.balign 64\n" #symbol ":\n.incbin \"" file "\"\n.popsection"); \
  extern "C" __attribute__((visibility("hidden"))) const unsigned char symbol[]

// The second level lets cuda.h turn a name into its versioned one first.
#define BYOC_QUOTE_(name) #name
#define BYOC_QUOTE(name) BYOC_QUOTE_(name)

// BYOC_DRIVER(cuInit) is the driver's function; BYOC_CUDA(cuInit, 0) calls it and checks.
#define BYOC_DRIVER(name)                                                           \
  ([] {                                                                             \
    static const auto function =                                                    \
        reinterpret_cast<decltype(&name)>(::byoc::driver_symbol(BYOC_QUOTE(name))); \
    return function;                                                                \
  }())
#define BYOC_CUDA(name, ...) ::byoc::check_driver(BYOC_DRIVER(name)(__VA_ARGS__), #name)

namespace byoc {

// `kind` is the Python exception that the caller sees.
struct Error {
  const char* kind;
  std::string message;
};

inline void* driver_symbol(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw Error{"RuntimeError", "no NVIDIA driver: libcuda.so.1 cannot be loaded"};
  void* symbol = dlsym(library, name);
  if (!symbol) {
    throw Error{"RuntimeError", std::string("the NVIDIA driver lacks ") + name + "; update it"};
  }
  return symbol;
}

inline void check_driver(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) return;
  const char* text = nullptr;
  BYOC_DRIVER(cuGetErrorString)(status, &text);
  throw Error{"RuntimeError", std::string(call) + " failed: " + (text ? text : "unknown error")};
}

constexpr int kMaxDevices = 64;

// One value for each device, made by the first thread that asks for it.
template <class T>
class PerDevice {
 public:
  template <class Make>
  T& get(int index, Make make) {
    if (index < 0 || index >= kMaxDevices) {
      throw Error{"ValueError", "there is no device cuda:" + std::to_string(index)};
    }
    if (T* value = values_[index].load(std::memory_order_acquire)) return *value;
    std::lock_guard<std::mutex> lock(mutex_);
    // Never freed: at exit the driver may be gone before a destructor runs.
    if (!values_[index].load()) values_[index].store(new T(make()));
    return *values_[index].load();
  }

 private:
  std::atomic<T*> values_[kMaxDevices] = {};
  std::mutex mutex_;
};

struct Device {
  int index;
  CUcontext context;
  int capability;
  int sm_count;
  int shared_bytes;   // the most that one block can have
  int largest_pitch;  // of a copy, in bytes

  static const Device& get(int index) {
    static PerDevice<Device> devices;
    return devices.get(index, [index] {
      CUdevice handle;
      Device device{index};
      BYOC_CUDA(cuInit, 0);
      BYOC_CUDA(cuDeviceGet, &handle, index);
      BYOC_CUDA(cuDevicePrimaryCtxRetain, &device.context, handle);
      auto attribute = [handle](CUdevice_attribute which) {
        int value;
        BYOC_CUDA(cuDeviceGetAttribute, &value, which, handle);
        return value;
      };
      device.capability = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) * 10 +
                          attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
      device.sm_count = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
      device.shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
      device.largest_pitch = attribute(CU_DEVICE_ATTRIBUTE_MAX_PITCH);
      return device;
    });
  }
};

// Makes a device current for one scope, and gives the caller's back.
class DeviceScope {
 public:
  explicit DeviceScope(const Device& device) {
    CUcontext current;
    BYOC_CUDA(cuCtxGetCurrent, &current);
    pushed_ = current != device.context;
    if (pushed_) BYOC_CUDA(cuCtxPushCurrent, device.context);
  }
  ~DeviceScope() {
    CUcontext popped;
    if (pushed_) BYOC_DRIVER(cuCtxPopCurrent)(&popped);
  }
  DeviceScope(const DeviceScope&) = delete;

 private:
  bool pushed_;
};

// Lets one-time set-up run while this thread captures a graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { BYOC_CUDA(cuThreadExchangeStreamCaptureMode, &mode_); }
  ~RelaxedCapture() { BYOC_DRIVER(cuThreadExchangeStreamCaptureMode)(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Of its own kind, so that a C caller gets a status of its own.
struct WrongCard : Error {};

inline WrongCard wrong_card(const char* target, const Device& device) {
  const std::string card = "sm_" + std::to_string(device.capability);
  return {{"RuntimeError", std::string("this library was built for ") + target +
                               ", but cuda:" + std::to_string(device.index) + " is an " + card +
                               " card; build it again with --arch " + card}};
}

// Loads a fatbin built for `arch` on the current device.
inline CUmodule load_module(const void* image, const char* arch, const Device& device) {
  RelaxedCapture relaxed;
  CUmodule module;
  CUresult status = BYOC_DRIVER(cuModuleLoadData)(&module, image);
  if (status == CUDA_ERROR_NO_BINARY_FOR_GPU || status == CUDA_ERROR_INVALID_PTX) {
    throw wrong_card(arch, device);
  }
  check_driver(status, "cuModuleLoadData");
  return module;
}

}  // namespace byoc
