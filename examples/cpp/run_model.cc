// Runs a library from `byoc build --weights` through TVM's runtime, with no Python.

#include <dlfcn.h>

#include <iostream>

#include "weights.h"

using namespace example;

constexpr int kNewestFormat = 2;
constexpr int kPooledMemory = 2;
constexpr DLDevice kCpu{kDLCPU, 0}, kGpu{kDLCUDA, 0};

ffi::Module virtual_machine(const ffi::Module& library, DLDevice device) {
  auto open = library->GetFunction("vm_load_executable");
  require(open.has_value(), "the library was not built by byoc");
  auto vm = (*open)().cast<ffi::Module>();
  ffi::Function start = vm->GetFunction("vm_initialization").value();
  // The last device is the host, which computes shapes.
  start(int{device.device_type}, device.device_id, kPooledMemory, int{kDLCPU}, 0, kPooledMemory);
  return vm;
}

void gather(const ffi::Any& result, std::map<std::string, Tensor>& outputs) {
  if (auto fields = result.as<ffi::Array<ffi::Any>>()) {
    for (const auto& part : *fields) gather(part, outputs);
  } else {
    outputs.emplace("output" + std::to_string(outputs.size()), result.cast<ffi::Tensor>());
  }
}

void run(const Path& model, const Path& weights, const Path& inputs, const Path& outputs) {
  // This registers the GPU with TVM. A library for the CPU does without.
  bool has_cuda = dlopen("libtvm_runtime_cuda.so", RTLD_NOW | RTLD_GLOBAL);
  if (!has_cuda) std::cerr << "no GPU: " << dlerror() << "\n";

  ffi::Module library = ffi::Module::LoadFromFile(std::filesystem::absolute(model).string());
  ffi::Module vm = virtual_machine(library, kCpu);
  json::Value signature = json::Parse(call(vm, "byoc_signature", {}).cast<ffi::String>());
  int version = field<int>(signature, "version");
  require(version <= kNewestFormat, "the library has a later format; update this program");
  require(signature.cast<json::Object>().count("tables"), "build the library with --weights");
  DLDevice device = field<std::string>(signature, "target") == "cpu" ? kCpu : kGpu;
  if (device.device_type == kDLCUDA) {
    require(has_cuda, "the library was built for a GPU");
    vm = virtual_machine(library, device);
  }

  auto table = field<json::Object>(field<json::Object>(signature, "tables"), "main");
  std::vector<ffi::Any> prepared = load_weights(vm, table, read_checkpoint(weights), device);

  // The weights are the last parameters of `main`. The machine checks each input's type and shape.
  auto parameters = field<json::Array>(field<json::Object>(signature, "functions"), "main");
  size_t count = parameters.size() - field<json::Array>(table, "weights").size();
  Checkpoint given = read_safetensors(inputs);
  std::vector<ffi::Any> arguments;
  for (size_t at = 0; at < count; ++at) {
    auto name = field<std::string>(parameters[at], "name");
    require(given.count(name), inputs.string() + " has no input " + name);
    arguments.push_back(given[name].to(device));
  }
  arguments.insert(arguments.end(), prepared.begin(), prepared.end());

  std::map<std::string, Tensor> results;
  gather(call(vm, "main_prepared", arguments), results);
  write_safetensors(outputs, results);
}

int main(int count, char** words) {
  if (count != 5) {
    std::cerr << "usage: run_model MODEL.so WEIGHTS INPUTS.safetensors NEW_OUTPUTS.safetensors\n";
    return 2;
  }
  try {
    run(words[1], words[2], words[3], words[4]);
  } catch (const std::exception& error) {
    std::cerr << "run_model: " << error.what() << "\n";
    return 1;
  }
}
