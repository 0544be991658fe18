// What the host hands to an attention kernel. Both g++ and nvcc read this file.
#pragma once

#include "byoc/common/params.h"

namespace byoc::attention {

constexpr int kMaxMasks = 2, kMaxStepOperands = 4;
constexpr int kLargestCount = 1 << 29;  // of queries and keys, and a band's offsets

// A batch of matrices, one for each head of each sequence. Strides count elements.
struct View {
  const void* data;
  int64_t row_stride, column_stride;
  IndexMap batch;  // for TMA, in steps of the tensor map's third dimension
};

// A mask, or an operand of the steps on the scores.
struct OperandView {
  View view;
  const void* end;  // of the tensor under the view
  float fill;       // what a boolean mask adds to a dropped score, or puts in its place
};

// A weight is 2 ^ (exponent * masked(scale * steps(early_scale * q . k))), over its row's sum.
struct Params {
  int queries, keys;
  int diagonal;  // query i sees the keys up to i + diagonal
  int items;     // an item is one tile of the queries of one head
  Divisor items_per_head;
  float scale, exponent;
  View q, k, v, out;
  OperandView masks[kMaxMasks];

  int lowest;      // in a band, query i sees the keys from i + lowest on
  View bounds[2];  // each query's first key, and the one behind its last; either may have no data

  const void* starts[2];  // of packed sequences, among the queries and among the keys
  int start_count;
  bool bottom_right;   // each sequence's own lengths move its band
  int value_row_step;  // for TMA: a row of V, in steps of its tensor map's third dimension

  float early_scale;
  OperandView operands[kMaxStepOperands];

  View sink;  // times `sink_scale`, it is the masked score of a further key, whose value is zero
  float sink_scale;

  View exempt;  // a boolean for each query: whether the one mask with kExempts leaves its scores be
};

}  // namespace byoc::attention
