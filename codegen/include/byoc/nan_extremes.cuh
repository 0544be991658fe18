// For TVM's kernels, ahead of the first: min and max that keep a NaN.
#pragma once

#include <type_traits>

namespace byoc {

template <bool kLargest, class A, class B>
__device__ __forceinline__ auto extreme(A a, B b) {
  if constexpr (std::is_class_v<A> && std::is_same_v<A, B>) {  // half and bfloat16
    return kLargest ? __hmax_nan(a, b) : __hmin_nan(a, b);
  } else {
    return a != a ? a : b != b ? b : kLargest ? max(a, b) : min(a, b);
  }
}

}  // namespace byoc

#define max(a, b) byoc::extreme<true>(a, b)
#define min(a, b) byoc::extreme<false>(a, b)
