// The host side of the attention kernels: from a problem's sizes to tensor maps and a launch.
#pragma once

#include <algorithm>

#include "byoc/attention/params.h"
#include "byoc/host/plain_launch.h"
#include "byoc/host/tensor_map.h"

namespace byoc::attention {
// Local to each object file, so that two of them can share a library whatever built them.
namespace {

struct Operand {
  Strided tensor;                   // its `leading` is the stride of the rows
  int64_t elements, element_bytes;  // of the whole tensor
  int64_t offset, column_stride;

  const char* at(int64_t element) const {
    return static_cast<const char*>(tensor.data) + element * element_bytes;
  }

  OperandView on_scores(float fill = 0) const { return {view(), at(elements), fill}; }

  // With batch strides in steps of `unit` elements.
  View view(int64_t unit = 1) const {
    return {at(offset), tensor.leading, column_stride, index_map(tensor, unit)};
  }
};

struct Problem {
  int64_t batch, queries, keys, diagonal;
  float scale, exponent;
  Operand q, k, v, out, masks[kMaxMasks];
  float fills[kMaxMasks];
  int64_t lowest = -2 * kLargestCount;
  Operand bounds[2];
  const void* starts[2];
  int64_t start_count = -1;  // if the sequences are not packed
  bool bottom_right;
  float early_scale;
  Operand operands[kMaxStepOperands], sink;
  float sink_scale;
  Operand exempt;

  // Otherwise the result is empty, or has been filled with zeros.
  bool needs_kernel(const Call& call, int64_t items) const {
    if (batch == 0 || queries == 0) return false;
    if (std::max({batch, queries, keys, items}) > kLargestCount) {
      call.fail("ValueError", "attention takes at most 2^29 queries, keys and tiles of queries");
    }
    if (keys > 0) return true;
    DeviceScope scope(call.device());
    BYOC_CUDA(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(out.tensor.data), 0,
              out.elements * out.element_bytes, call.stream());
    return false;
  }

  Params params(int64_t heads, int64_t items_per_head) const {
    Params p{};
    p.queries = queries;
    p.keys = keys;
    p.diagonal = diagonal;
    p.items = heads * items_per_head;
    p.items_per_head = Divisor::of(items_per_head);
    p.scale = scale;
    p.exponent = exponent;
    p.q = q.view(), p.k = k.view(), p.v = v.view(), p.out = out.view();
    for (int i = 0; i < kMaxMasks; ++i) p.masks[i] = masks[i].on_scores(fills[i]);
    p.lowest = lowest;
    for (int i = 0; i < 2; ++i) p.bounds[i] = bounds[i].view(), p.starts[i] = starts[i];
    p.start_count = start_count;
    p.bottom_right = bottom_right;
    p.early_scale = early_scale;
    for (int i = 0; i < kMaxStepOperands; ++i) p.operands[i] = operands[i].on_scores();
    p.sink = sink.view();
    p.sink_scale = sink_scale;
    p.exempt = exempt.view();
    return p;
  }
};

struct KernelShape {
  bool tma;
  int tile_m, tile_n, depth, value_depth, threads, shared_bytes;
};

class Kernel {
 public:
  Kernel(const char* name, const void* image, const char* arch, KernelShape shape)
      : kernel_(name, image, arch, shape.shared_bytes), shape_(shape) {}

  [[gnu::noinline]] void launch(const Call& call, const Problem& problem) {
    const bool packed = problem.start_count >= 0;
    const int64_t per_head = packed ? problem.queries / shape_.tile_m + problem.start_count + 1
                                    : (problem.queries + shape_.tile_m - 1) / shape_.tile_m;
    if (!problem.needs_kernel(call, problem.batch * per_head)) return;
    const Device& device = call.device();
    DeviceScope scope(device);
    Params p = problem.params(problem.batch, per_head);
    TensorMaps<3> maps;
    if (shape_.tma) {
      p.q = describe(call, problem.q, problem.queries, shape_.depth, shape_.tile_m, maps.at[0]);
      p.k = describe(call, problem.k, problem.keys, shape_.depth, shape_.tile_n, maps.at[1]);
      p.v = packed ? describe_packed_values(call, problem, maps.at[2], p.value_row_step)
                   : describe(call, problem.v, problem.keys, shape_.value_depth, shape_.tile_n,
                              maps.at[2]);
    }
    void* arguments[] = {&p, &maps};
    const int blocks = shape_.tma ? std::min(p.items, device.sm_count) : p.items;
    kernel_.launch(call, blocks, shape_.threads, 1, arguments);
  }

 private:
  // A single row or head has no stride, so it gets one that TMA takes.
  static int64_t row_stride(const Operand& operand) {
    return operand.tensor.leading ? operand.tensor.leading : 128;
  }

  static void encode(CUtensorMap& map, const void* data, int depth, Mode lines, Mode batch,
                     int tile) {
    TiledTensor tensor{data, /*element_bytes=*/2, /*input=*/true, depth, lines, batch};
    tensor.promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    tensor.encode(&map, 64, tile);
  }

  View describe(const Call& call, const Operand& operand, int64_t rows, int depth, int tile,
                CUtensorMap& map) const {
    const Mode lines{rows, row_stride(operand)};
    const Mode batch = joined_batch(call, operand.tensor, lines.stride);
    const View view = operand.view(batch.stride);
    encode(map, view.data, depth, lines, batch, tile);
    return view;
  }

  // A weight of zero would still carry the next sequence's NaN into this one. So the map holds just
  // the tile of rows before any row, which its third dimension picks, and TMA gives zeros behind.
  View describe_packed_values(const Call& call, const Problem& problem, CUtensorMap& map,
                              int& row_step) const {
    const Mode lines{shape_.tile_n, row_stride(problem.v)};
    Strided ends = problem.v.tensor;
    ends.modes[kMaxModes - 1] = {problem.keys + 1, lines.stride};
    const Mode batch = joined_batch(call, ends, lines.stride);
    row_step = lines.stride / batch.stride;
    const void* before = problem.v.at(problem.v.offset - lines.extent * lines.stride);
    encode(map, before, shape_.value_depth, lines, batch, shape_.tile_n);
    return problem.v.view(batch.stride);
  }

  PlainKernel kernel_;
  KernelShape shape_;
};

}  // namespace
}  // namespace byoc::attention
