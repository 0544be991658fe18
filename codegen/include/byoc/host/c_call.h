// The boundary between a C program and a region: raw pointers and sizes in, a status out.
#pragma once

#include <algorithm>
#include <cstring>
#include <initializer_list>

#include "byoc/host/named_call.h"
#include "byoc/interface.h"

namespace byoc {

// A raw pointer has no dtype to check.
namespace dtype {
enum Name {
  float16,
  bfloat16,
  float32,
  float8_e4m3fn,
  float8_e5m2,
  int8,
  uint8,
  int32,
  int16,
  uint16,
  uint32,
  int64,
  uint64,
  float64,
  bool8
};
}  // namespace dtype

struct Argument {
  enum Role { kInput, kOutput, kSpare };

  int position;
  Role role;
  const char* label;
  const void* data;
  int element_bytes;
  std::initializer_list<double> shape;  // so that no product of the caller's sizes overflows
  int may_be = -1;                      // the position of the input that it is written over

  double bytes(double least_extent = 0) const {
    double product = element_bytes;
    for (double extent : shape) product *= std::max(extent, least_extent);
    return product;
  }
  uintptr_t begin() const { return reinterpret_cast<uintptr_t>(data); }
  uintptr_t end() const { return data ? begin() + static_cast<uintptr_t>(bytes()) : 0; }
};

// It lasts no longer than the expression that makes it.
class Call : public NamedCall {
 public:
  Call(const char* region, std::initializer_list<Argument> arguments,
       std::initializer_list<int64_t> sizes, int device, void* stream)
      : NamedCall(region), arguments_(arguments), sizes_(sizes), device_(device), stream_(stream) {}

  // All that can be known of raw arguments. The driver is not asked.
  void check() const {
    for (const int64_t& size : sizes_) {
      if (size >= 0) continue;
      fail("ValueError",
           "s" + std::to_string(&size - sizes_.begin()) + " is negative: " + std::to_string(size));
    }
    for (const Argument& argument : arguments_) {
      if (argument.bytes(1) >= kMostBytes)
        refuse(argument, "is too large: the limit is 2^48 bytes");
      if (!argument.bytes()) continue;
      if (!argument.data && argument.role != Argument::kSpare) refuse(argument, "is null");
      if (argument.begin() % 16) refuse(argument, "must start at an address aligned to 16 bytes");
    }
    for (const Argument& written : arguments_) {
      if (written.role == Argument::kInput) continue;
      for (const Argument& other : arguments_) check_apart(written, other);
    }
    if (device_ < 0) fail("ValueError", "there is no device cuda:" + std::to_string(device_));
  }

  void expect_arguments(int /*count*/, bool /*takes_spare*/ = false) const {}
  int64_t dim(int position, int axis) const { return at(position).shape.begin()[axis]; }
  void* data(int position, dtype::Name, std::initializer_list<int64_t> /*shape*/) const {
    return const_cast<void*>(at(position).data);
  }
  void* spare(int position, int64_t bytes) const { return data(position, dtype::uint8, {bytes}); }

  const Device* likely_device() const { return &device(); }
  const Device& device() const { return Device::get(device_); }
  CUstream stream() const { return static_cast<CUstream>(stream_); }

 private:
  static constexpr double kMostBytes = int64_t{1} << 48;

  [[noreturn, gnu::cold]] void refuse(const Argument& argument, const std::string& why) const {
    fail("ValueError", argument.label + (" " + why));
  }

  void check_apart(const Argument& written, const Argument& other) const {
    if (&written == &other || (written.may_be == other.position && written.data == other.data))
      return;
    if (std::max(written.begin(), other.begin()) < std::min(written.end(), other.end())) {
      refuse(written, std::string("overlaps ") + other.label);
    }
  }

  const Argument& at(int position) const {
    return *std::find_if(arguments_.begin(), arguments_.end(),
                         [=](const Argument& argument) { return argument.position == position; });
  }

  std::initializer_list<Argument> arguments_;
  std::initializer_list<int64_t> sizes_;
  int device_;
  void* stream_;
};

inline thread_local std::string last_error;

inline byoc_status run_region(void (*body)(Call&), Call call) noexcept {
  try {
    call.check();
    body(call);
    return BYOC_OK;
  } catch (const WrongCard& error) {
    last_error = error.message;
    return BYOC_WRONG_CARD;
  } catch (const Error& error) {
    last_error = error.message;
    return std::strcmp(error.kind, "RuntimeError") ? BYOC_BAD_ARGUMENT : BYOC_FAILED;
  } catch (const std::exception& error) {
    last_error = error.what();
    return BYOC_FAILED;
  }
}

}  // namespace byoc

// The function that C calls comes later, and has the region's own parameters.
#define BYOC_REGION(name) BYOC_VARIANT(name)
