// What the host hands to a grouped GEMM's policies. Both g++ and nvcc read this file.
#pragma once

#include "byoc/gemm/params.h"

namespace byoc {

struct GroupedParams {
  const int* ends;  // of each group's rows; the last group takes all that are left
  int groups, rows;
  Divisor tile_m, tiles_n;
};

struct PickedParams {
  const void* picks;  // each row's group
  bool wide;          // as int64, not int32
  int groups, rows;
  Divisor tiles_n;
};

struct OwnRowsParams {
  int depth, columns;
};

struct GatherParams {
  const void *data, *index;
  bool wide;  // the index is int64, not int32
  int stored_rows;
  uint32_t row_bytes;
};

}  // namespace byoc
