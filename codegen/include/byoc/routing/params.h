// What the host hands to a top-k and to a counting sort. Both g++ and nvcc read this file.
#pragma once

#include "byoc/common/params.h"

namespace byoc::routing {

constexpr int kRowsOfABlock = 4;  // of a top-k; each has a warp
constexpr int kMostSortThreads = 1024;

struct TopKParams {
  const void* scores;
  void *values, *indices;
  int64_t rows;
};

struct SortParams {
  const void* keys;
  int count;
  int share;  // the keys that one block places; a multiple of its threads
};

}  // namespace byoc::routing
