// How fast the ranks of one channel reach each other. All of them hold the same two numbers.
#pragma once

namespace byoc::ccl {

// An all-reduce among R ranks takes `latency + 2 * (R - 1) / R * bytes / bandwidth` microseconds.
struct Link {
  double latency = 0, bandwidth = 0;

  bool is_measured() const { return bandwidth > 0; }
};

}  // namespace byoc::ccl
