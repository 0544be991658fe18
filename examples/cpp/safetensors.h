// Reads and writes safetensors files. A tensor is read a piece at a time.
#pragma once

#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/json.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

namespace example {

namespace ffi = tvm::ffi;
namespace json = tvm::ffi::json;
using Path = std::filesystem::path;
using ffi::Tensor;

// TVM's wheel lacks headers that `tvm/runtime/tensor.h` includes, so its runtime is called by name.
template <typename... Arguments>
ffi::Any runtime(const std::string& name, const Arguments&... arguments) {
  return ffi::Function::GetGlobalRequired("runtime." + name)(arguments...);
}

inline void require(bool holds, const std::string& fault) {
  if (!holds) throw std::runtime_error(fault);
}

template <typename T>
T field(const json::Value& object, const char* key) {
  return object.cast<json::Object>().at(ffi::String(key)).cast<T>();
}

template <typename T>
std::vector<T> list(const json::Value& object, const char* key) {
  std::vector<T> items;
  for (const auto& item : field<json::Array>(object, key)) items.push_back(item.cast<T>());
  return items;
}

inline const std::map<std::string, std::string> kDtypes = {
    {"BOOL", "bool"},           {"F16", "float16"}, {"BF16", "bfloat16"},
    {"F32", "float32"},         {"F64", "float64"}, {"F8_E4M3", "float8_e4m3fn"},
    {"F8_E5M2", "float8_e5m2"}, {"I8", "int8"},     {"I16", "int16"},
    {"I32", "int32"},           {"I64", "int64"},   {"U8", "uint8"},
    {"U16", "uint16"},          {"U32", "uint32"},  {"U64", "uint64"}};

struct Stored {
  Path file;
  std::string dtype;
  std::vector<int64_t> shape;
  uint64_t offset, bytes;

  // Calls `take(data, size, offset)` for each piece.
  template <typename Take>
  void read(Take take) const {
    std::ifstream stream(file, std::ios::binary);
    stream.seekg(offset);
    std::vector<char> piece(std::min<uint64_t>(bytes, 1 << 22));
    for (uint64_t done = 0; done < bytes; done += piece.size()) {
      piece.resize(std::min<uint64_t>(piece.size(), bytes - done));
      require(stream.read(piece.data(), piece.size()).good(), file.string() + " is cut short");
      take(piece.data(), piece.size(), done);
    }
  }

  // `see(data, size)` gets each piece on its way.
  template <typename See>
  Tensor to(DLDevice device, See see) const {
    DLDataType type = ffi::StringToDLDataType(dtype);
    uint64_t size = type.bits / 8;
    for (int64_t extent : shape) {
      require(extent >= 0 && !__builtin_mul_overflow(size, extent, &size),
              file.string() + " is damaged");
    }
    require(size == bytes, file.string() + " is damaged");
    auto tensor = runtime("TVMTensorAllocWithScope", ffi::Shape(shape), type, device, nullptr);
    read([&](void* data, int64_t count, int64_t at) {
      see(static_cast<const char*>(data), count);
      auto view =
          runtime("TVMTensorCreateView", tensor, ffi::Shape{count}, DLDataType{kDLUInt, 8, 1}, at);
      runtime("TVMTensorCopyFromBytes", view, data, count);
    });
    return tensor.cast<Tensor>();
  }

  Tensor to(DLDevice device) const {
    return to(device, [](const char*, size_t) {});
  }
};

using Checkpoint = std::map<std::string, Stored>;

inline json::Value read_json(std::istream& stream, uint64_t length, const Path& file) {
  require(length <= 100 << 20, file.string() + " is no safetensors file and no index");
  std::string text(length, ' ');
  require(stream.read(text.data(), length).good(), file.string() + " is cut short");
  ffi::String fault;
  json::Value content = json::Parse(text, &fault);
  require(fault.empty(), file.string() + " is damaged: " + std::string(fault));
  return content;
}

inline Checkpoint read_safetensors(const Path& file) {
  uint64_t size = std::filesystem::file_size(file), length = 0;
  std::ifstream stream(file, std::ios::binary);
  stream.read(reinterpret_cast<char*>(&length), sizeof length);
  Checkpoint tensors;
  for (const auto& [key, entry] : read_json(stream, length, file).cast<json::Object>()) {
    auto name = key.cast<std::string>();
    if (name == "__metadata__") continue;
    auto code = field<std::string>(entry, "dtype");
    auto span = list<uint64_t>(entry, "data_offsets");
    require(span.size() == 2 && span[0] <= span[1] && span[1] <= size - 8 - length,
            file.string() + " is cut short or damaged");
    tensors[name] = {file, kDtypes.count(code) ? kDtypes.at(code) : code,
                     list<int64_t>(entry, "shape"), 8 + length + span[0], span[1] - span[0]};
  }
  return tensors;
}

// A safetensors file, or the index of a checkpoint that is sharded over several.
inline Checkpoint read_checkpoint(const Path& file) {
  if (file.extension() != ".json") return read_safetensors(file);
  std::ifstream stream(file, std::ios::binary);
  json::Value index = read_json(stream, std::filesystem::file_size(file), file);
  std::map<std::string, Checkpoint> shards;
  Checkpoint tensors;
  for (const auto& [key, place] : field<json::Object>(index, "weight_map")) {
    auto name = key.cast<std::string>(), shard = place.cast<std::string>();
    Path relative(shard);
    require(relative.is_relative() && !std::count(relative.begin(), relative.end(), ".."),
            "the shard " + shard + " lies outside the index's folder");
    if (!shards.count(shard)) shards[shard] = read_safetensors(file.parent_path() / relative);
    require(shards[shard].count(name), shard + " does not hold " + name);
    tensors[name] = shards[shard][name];
  }
  return tensors;
}

// The file must be new, so that no input is lost.
inline void write_safetensors(const Path& file, const std::map<std::string, Tensor>& tensors) {
  json::Object header;
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    int64_t begin = data.size(), bytes = ffi::GetDataSize(tensor);
    data.resize(begin + bytes);
    if (bytes) runtime("TVMTensorCopyToBytes", tensor, static_cast<void*>(&data[begin]), bytes);
    std::string dtype = ffi::DLDataTypeToString(tensor.dtype());
    auto code = std::find_if(kDtypes.begin(), kDtypes.end(),
                             [&](const auto& pair) { return pair.second == dtype; });
    require(code != kDtypes.end(), "safetensors has no " + dtype);
    json::Array shape(tensor.shape().begin(), tensor.shape().end());
    header.Set(name, json::Object{{"dtype", code->first},
                                  {"shape", shape},
                                  {"data_offsets", json::Array{begin, begin + bytes}}});
  }
  std::string text = json::Stringify(header);
  uint64_t length = text.size();
  text = std::string(reinterpret_cast<const char*>(&length), sizeof length) + text + data;
  std::FILE* stream = std::fopen(file.c_str(), "wbx");
  require(stream, "cannot make the new file " + file.string());
  bool is_whole = std::fwrite(text.data(), 1, text.size(), stream) == text.size();
  if (std::fclose(stream) != 0 || !is_whole) {
    std::filesystem::remove(file);
    require(false, "cannot write " + file.string());
  }
}

}  // namespace example
