// Calls a library from threads with a stream each, for test_streams.py. It runs on the recording
// card. Its arguments are the folder of TVM's runtime, and the library.
#include <cuda.h>
#include <dlfcn.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/module.h>

#include <cstdio>
#include <future>
#include <vector>

namespace ffi = tvm::ffi;

ffi::Any empty(int rows, int card) {
  const auto allocate = ffi::Function::GetGlobalRequired("runtime.TVMTensorAllocWithScope");
  return allocate(ffi::Shape{rows, 64}, DLDataType{kDLFloat, 16, 1}, DLDevice{kDLCUDA, card},
                  nullptr);
}

ffi::Any call_on_new_stream(ffi::Module library, int card, ffi::Any x, ffi::Any w) {
  CUstream stream;
  reinterpret_cast<decltype(&cuStreamCreate)>(dlsym(RTLD_DEFAULT, "cuStreamCreate"))(&stream, 1);
  TVMFFIEnvSetStream(kDLCUDA, card, stream, nullptr);
  auto machine = library->GetFunction("vm_load_executable").value()().cast<ffi::Module>();
  const int pooled = 2;
  machine->GetFunction("vm_initialization").value()(+kDLCUDA, card, pooled, +kDLCPU, 0, pooled);
  const ffi::Function main = machine->GetFunction("main").value();
  for (int step = 0; step < 10; ++step) main(x, w);
  return main(x, w);
}

int main(int, char** arguments) {
  if (!dlopen((std::string(arguments[1]) + "/libtvm_runtime_cuda.so").c_str(),
              RTLD_NOW | RTLD_GLOBAL))
    return 1;
  const ffi::Any x = empty(300, 0), w = empty(64, 0);
  dprintf(1, R"({"note": "threads", "starts": true})"
             "\n");
  std::vector<ffi::Any> results;
  for (int load = 0; load < 2; ++load) {
    {
      const ffi::Module library = ffi::Module::LoadFromFile(arguments[2]);
      std::future<ffi::Any> threads[3];
      for (auto& one : threads)
        one = std::async(std::launch::async, call_on_new_stream, library, 0, x, w);
      for (auto& one : threads) results.push_back(one.get());
    }
    if (dlopen(arguments[2], RTLD_NOW | RTLD_NOLOAD)) return 2;
  }
  results.clear();
  try {
    call_on_new_stream(ffi::Module::LoadFromFile(arguments[2]), 1, x, w);
  } catch (const ffi::Error& error) {
    dprintf(1,
            R"({"why": "%s"})"
            "\n",
            error.message().c_str());
  }
}
