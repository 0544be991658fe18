// What the host hands to the halo kernel. Both g++ and nvcc read this file.
#pragma once

#include "byoc/common/params.h"

namespace byoc {

struct HaloAxis {
  int size, outputs, before;
  Divisor tiles;
};

struct HaloParams {
  const void *image, *filter;
  void* out;
  HaloAxis z, y, x;
  Divisor slabs;
  int channels, columns;
  int dilation;  // along x
};

}  // namespace byoc
