// What every entry point needs. Its `Call` comes from TVM, or from a C program.
#pragma once

#include "byoc/host/cards.h"

#ifdef BYOC_WITHOUT_TVM
#include "byoc/host/c_call.h"
#else
#include "byoc/host/tvm_call.h"
#endif

// Makes a function of the body that follows: a region's code, which is not exported.
#define BYOC_VARIANT(name) static void run_##name(byoc::Call& call)

namespace byoc {

// A tensor that is part of the library: the global `data` of a fatbin.
class Constant {
 public:
  Constant(const void* image, const char* arch) : image_(image), arch_(arch) {}

  const void* data(const Call& call) {
    const Device& device = call.device();
    return reinterpret_cast<const void*>(addresses_.get(device.index, [&] {
      DeviceScope scope(device);
      RelaxedCapture relaxed;
      CUdeviceptr address;
      BYOC_CUDA(cuModuleGetGlobal, &address, nullptr, load_module(image_, arch_, device), "data");
      return address;
    }));
  }

 private:
  const void* image_;
  const char* arch_;
  PerDevice<CUdeviceptr> addresses_;
};

// There is a variant for each architecture of `target`.
inline void run_for_card(Call& call, const char* target,
                         std::initializer_list<void (*)(Call&)> variants) {
  const Device* device = call.likely_device();
  variants.begin()[device ? pick_arch(target, *device) : 0](call);
}

}  // namespace byoc
