// What the host hands to the kernel for few queries. Both g++ and nvcc read this file.
#pragma once

#include "byoc/attention/params.h"

namespace byoc::attention::decode {

constexpr int kMostWarps = 8, kMostSplits = 16;
constexpr int kMostPrologueTensors = 16, kMostPrologueSymbols = 4;
// A tile's third coordinate for TMA is its start, in steps of so many bytes. So pages need no more.
constexpr int kTmaStep = 16;

struct PrologueArguments {
  const void* tensors[kMostPrologueTensors];
  int64_t symbols[kMostPrologueSymbols];
};

// Key j lies in row j % size of the page that column j / size of the table names.
struct Pages {
  View table;
  Divisor size;
  int64_t count, stride;  // of the pool's pages
};

// A group is the heads that share their K and V. Its rows are their queries, head by head, and an
// item is 16 of those. Where an item has several clusters, they leave their parts in `saved`, and a
// second launch gathers those.
struct Params : attention::Params {
  int group;
  Divisor rows_per_head;
  Divisor splits;     // the blocks of a cluster
  Divisor parts;      // the clusters of an item
  int gathered;       // in the second launch, the parts of the first
  int mask_rows;      // so many rows in a row show all that the masks hold for an item
  int prefetched;     // tiles that each warp asks L2 for while the kernel before still runs
  bool finite_fills;  // whether a mask may hide keys by less than infinity
  Pages pages[2];     // of K and of V
  bool tma;           // whether whole tiles come by TMA
  void* saved;
  PrologueArguments prologue;
};

}  // namespace byoc::attention::decode
