// The host side of a source whose weights are expressions of packed tensors.
#pragma once

#include "byoc/gemm/dense/launch.h"
#include "byoc/gemm/packed/params.h"

namespace byoc {
namespace {

// `Rows` is the source of the left operand.
template <class Rows>
struct Decoded {
  struct Params : Rows::Params {
    packed::Tensors tensors;
  };

  packed::Tensors tensors;
  Rows rows = {};

  template <class P>
  void describe(Matrices matrices, P& p) const {
    matrices.decodes_right = true;
    rows.describe(matrices, p);
    p.source.tensors = tensors;
  }
};

}  // namespace
}  // namespace byoc
