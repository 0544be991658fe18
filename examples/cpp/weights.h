// Holds a checkpoint to a library's table of weights, and prepares its tensors on the device.
#pragma once

#include <tvm/ffi/extra/module.h>

#include <array>
#include <cmath>
#include <cstring>

#include "safetensors.h"

namespace example {

inline ffi::Any call(const ffi::Module& vm, const std::string& name,
                     const std::vector<ffi::Any>& values) {
  std::vector<ffi::AnyView> arguments(values.begin(), values.end());
  ffi::Any result;
  vm->GetFunction(name).value().CallPacked(arguments.data(), arguments.size(), &result);
  return result;
}

// As zlib's.
inline uint32_t crc32(const Stored& tensor) {
  std::array<uint32_t, 256> table;
  for (uint32_t byte = 0; byte < 256; ++byte) {
    table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit)
      table[byte] = table[byte] >> 1 ^ (table[byte] & 1) * 0xedb88320;
  }
  uint32_t value = ~0u;
  tensor.read([&](const char* data, size_t size, uint64_t) {
    for (size_t at = 0; at < size; ++at) value = value >> 8 ^ table[(value ^ data[at]) & 255];
  });
  return ~value;
}

// The largest finite magnitude among float32 or bfloat16 numbers, or `largest` if that is more.
inline float largest_in(const char* data, size_t size, size_t width, float largest) {
  for (size_t at = 0; at < size; at += width) {
    float value = 0;
    std::memcpy(reinterpret_cast<char*>(&value) + sizeof value - width, data + at, width);
    if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
  }
  return largest;
}

// The checkpoint's tensor under any of the entry's names, or null.
inline const Stored* find(const json::Value& entry, const Checkpoint& checkpoint) {
  const Stored* found = nullptr;
  auto dtype = field<std::string>(entry, "dtype");
  for (const auto& name : list<std::string>(entry, "names")) {
    if (!checkpoint.count(name)) continue;
    const Stored& tensor = checkpoint.at(name);
    require(tensor.dtype == dtype, name + " is " + tensor.dtype + ", and must be " + dtype);
    require(tensor.shape == list<int64_t>(entry, "shape"),
            name + " must have the shape " +
                std::string(json::Stringify(field<json::Array>(entry, "shape"))));
    require(!found || crc32(*found) == crc32(tensor), name + " differs from a weight tied to it");
    found = &tensor;
  }
  return found;
}

inline Tensor on_device(const json::Value& entry, const Stored& stored, DLDevice device) {
  if (!field<ffi::Optional<json::Array>>(entry, "magnitude")) return stored.to(device);
  float largest = 0;
  Tensor tensor = stored.to(device, [&](const char* data, size_t size) {
    largest = largest_in(data, size, stored.dtype == "float32" ? 4 : 2, largest);
  });
  auto bounds = list<double>(entry, "magnitude");
  require(largest == 0 || (bounds[0] <= largest && largest <= bounds[1]),
          "the largest magnitude in " + list<std::string>(entry, "names")[0] +
              " is beyond what this build's 16-bit steps need");
  return tensor;
}

// What `main_prepared` takes behind its inputs.
inline std::vector<ffi::Any> load_weights(const ffi::Module& vm, const json::Value& table,
                                          const Checkpoint& checkpoint, DLDevice device) {
  auto weights = field<json::Array>(table, "weights");
  std::vector<const Stored*> stored;
  for (const auto& entry : weights) {
    stored.push_back(find(entry, checkpoint));
    require(stored.back(), list<std::string>(entry, "names")[0] + " is missing");
  }
  for (const auto& entry : field<json::Array>(table, "structure")) {
    const Stored* held = find(entry, checkpoint);
    require(!held || crc32(*held) == field<int64_t>(entry, "crc32"),
            list<std::string>(entry, "names")[0] +
                " is part of the model's structure, and has other values here");
  }
  std::vector<ffi::Any> prepared;
  // Step by step, so that a weight is gone once it has been converted.
  for (const auto& step : field<json::Array>(table, "steps")) {
    std::vector<ffi::Any> read;
    for (int at : list<int>(step, "reads")) {
      read.push_back(on_device(weights[at], *stored[at], device));
    }
    auto function = field<ffi::Optional<ffi::String>>(step, "function");
    auto results = function ? call(vm, *function, read).cast<ffi::Array<ffi::Any>>()
                            : ffi::Array<ffi::Any>(read.begin(), read.end());
    runtime("Device_StreamSync", device, 0);
    auto places = list<size_t>(step, "gives");
    for (size_t at = 0; at < places.size(); ++at) {
      prepared.resize(std::max(prepared.size(), places[at] + 1));
      prepared[places[at]] = results[at];
    }
  }
  return prepared;
}

}  // namespace example
