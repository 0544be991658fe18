// What a region's call can do whoever makes it: fail, under the region's name.
#pragma once

#include "byoc/host/driver.h"

namespace byoc {

class NamedCall {
 public:
  explicit NamedCall(const char* region) : region_(region) {}

  [[noreturn, gnu::cold]] void fail(const char* kind, const std::string& why) const {
    throw Error{kind, std::string(region_) + ": " + why};
  }

  void expect_equal_depths(int64_t left, int64_t right) const {
    if (left != right) {
      fail("ValueError", "the inner sizes of a matmul differ: " + std::to_string(left) + " and " +
                             std::to_string(right));
    }
  }

 private:
  const char* region_;
};

}  // namespace byoc
