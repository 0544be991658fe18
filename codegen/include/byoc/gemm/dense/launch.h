// The host side of operands that are matrices in memory.
#pragma once

#include <numeric>

#include "byoc/gemm/problem.h"
#include "byoc/host/tensor_map.h"

namespace byoc {
namespace {

// Describes the operands of one launch, and encodes their tensor maps.
struct Matrices {
  const Call& call;
  const Problem& problem;
  const KernelShape& shape;
  Halved halved;
  CUtensorMap* maps;
  bool decodes_right = false;  // the weights have no memory, and their batches count lines

  Matrix left() const {
    return describe(problem.a, problem.m, shape.a_k_major, shape.tile_m, halved.left, maps);
  }

  void right(Matrix* weights) const {
    for (int i = 0; i < shape.weights(); ++i) {
      if (decodes_right) {
        weights[i].batch = index_map(problem.b[i], problem.k);
        continue;
      }
      weights[i] = describe(problem.b[i], problem.n[i / shape.products], shape.b_k_major,
                            shape.tile_n, halved.right, maps + 1 + i);
    }
  }

  Matrix describe(const Strided& matrix, int64_t extent, bool k_major, int tile, bool halves,
                  CUtensorMap* map) const {
    const int64_t k = problem.k;
    if (!shape.tma || k == 0) {
      // A line's length counts too, so that no copy reaches past the end of a single line.
      const int alignment = std::gcd<int64_t>(matrix.alignment(), k_major ? k : extent);
      return {matrix.data, matrix.leading, index_map(matrix, 1), alignment * shape.element_bytes};
    }
    const Mode lines{k_major ? extent : k, matrix.leading};
    const Mode batch = joined_batch(call, matrix, matrix.leading);
    const TiledTensor tensor{
        matrix.data, shape.element_bytes, /*input=*/shape.tf32, k_major ? k : extent, lines, batch};
    const int depth = kDepthBytes / shape.element_bytes;
    auto with_box = [&](CUtensorMap* to, int box_lines) { tensor.encode(to, depth, box_lines); };
    if (k_major) {
      for_panels(extent, tile, halves, map, with_box);
    } else {
      with_box(map, depth / (halves ? 2 : 1));
    }
    return {matrix.data, matrix.leading, index_map(matrix, batch.stride), 16};
  }

  // Encodes the map of a K-major operand's whole panels, and that of its short last one.
  template <class Encode>
  void for_panels(int64_t extent, int tile, bool halves, CUtensorMap* map, Encode with_box) const {
    with_box(map, extent < tile ? extent : tile / (halves ? 2 : 1));
    if (extent > tile && extent % tile)
      with_box(map + 1 + shape.weights() + shape.groups, extent % tile);
  }
};

struct Dense {
  struct Params {};

  template <class P>
  void describe(const Matrices& matrices, P& p) const {
    p.a = matrices.left();
    matrices.right(p.b);
  }
};

}  // namespace
}  // namespace byoc
