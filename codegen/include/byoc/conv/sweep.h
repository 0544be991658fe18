// The host side of a sliding window: checks its sizes, and turns them into a kernel's parameters.
#pragma once

#include <climits>

#include "byoc/conv/params.h"
#include "byoc/host/entry.h"

namespace byoc {
namespace {

struct Sweep {
  int64_t size, outputs, taps, stride, dilation, before, after;

  // From the first tap to the last.
  int64_t reach() const { return (taps - 1) * dilation; }

  void check(const Call& call) const {
    const int64_t room = size + before + after - reach() - 1;
    expect(call, size + before + after, room >= 0 && outputs == room / stride + 1);
  }

  // The padding is then taken off the output, and `after` may be negative.
  void check_transposed(const Call& call) const {
    const int64_t whole = (size - 1) * stride + reach() + 1;
    expect(call, whole, outputs == whole - before - after);
  }

  [[gnu::noinline]] void expect(const Call& call, int64_t padded, bool agrees) const {
    if (padded > INT_MAX) {
      call.fail("ValueError", "an image's height and width must each be below 2^31");
    }
    if (outputs > 0 && (size == 0 || !agrees)) {
      call.fail("ValueError", "a window of " + std::to_string(reach() + 1) + " does not give " +
                                  std::to_string(outputs) + " outputs from " +
                                  std::to_string(size) + " pixels");
    }
  }

  WindowAxis axis() const {
    return {static_cast<int>(size), static_cast<int>(stride), static_cast<int>(dilation),
            static_cast<int>(before), Divisor::of(outputs)};
  }
};

inline Window window_of(const Sweep& y, const Sweep& x, int per_tap) {
  return {y.axis(), x.axis(), Divisor::of(x.taps), Divisor::of(per_tap)};
}

}  // namespace
}  // namespace byoc
