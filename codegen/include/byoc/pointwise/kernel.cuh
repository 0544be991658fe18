// What the generated pointwise and reducing kernels are made of.
#pragma once

#include <limits>

#include "byoc/common/checked.cuh"
#include "byoc/common/dependent_launch.cuh"
#include "byoc/common/vector.cuh"

#define BYOC_EACH(i, count) _Pragma("unroll") for (int i = 0; i < count; ++i)

namespace byoc {

// Only an empty tensor, which is never read, has a divisor of zero.
template <class Index>
BYOC_DEVICE Index quotient(Index dividend, Index divisor) {
  return dividend / (divisor ? divisor : 1);
}

// The one buffer through which a block's results change their order.
BYOC_DEVICE uint4* stage_words() {
  __shared__ uint4 words[1024];
  return words;
}

template <class T>
BYOC_DEVICE T* stage() {
  return reinterpret_cast<T*>(stage_words());
}

// Called by the whole block, once each thread has put its elements on the stage.
template <int Count, class T>
BYOC_DEVICE void unstage(T* to) {
  __syncthreads();
  for (int i = threadIdx.x; i < Count * int(sizeof(T)) / 16; i += blockDim.x) {
    reinterpret_cast<uint4*>(to)[i] = stage_words()[i];
  }
  __syncthreads();
}

template <class T>
struct Sum {
  BYOC_DEVICE static T start() { return 0; }
  BYOC_DEVICE static T of(T a, T b) { return a + b; }
};

template <class T>
struct Prod {
  BYOC_DEVICE static T start() { return 1; }
  BYOC_DEVICE static T of(T a, T b) { return a * b; }
};

template <class T>
struct Max {
  using Limits = std::numeric_limits<T>;
  BYOC_DEVICE static T start() { return Limits::has_infinity ? -Limits::infinity() : Limits::min(); }
  BYOC_DEVICE static T of(T a, T b) { return maximum(a, b); }
};

template <class T>
struct Min {
  using Limits = std::numeric_limits<T>;
  BYOC_DEVICE static T start() { return Limits::has_infinity ? Limits::infinity() : Limits::max(); }
  BYOC_DEVICE static T of(T a, T b) { return minimum(a, b); }
};

// Gives each of `Count` threads that lie `Stride` apart their common totals, in a fixed order.
// Both are powers of two. `memory` has room for the values of all threads of the block.
template <class Combine, int Stride, int Count, class T, int Lanes>
BYOC_DEVICE void combine_threads(T (&values)[Lanes], void* memory) {
  constexpr int kGroup = Stride * Count, kStep = Stride > 32 ? Stride : 32;
#pragma unroll
  for (int distance = Stride; distance < kGroup && distance < 32; distance *= 2) {
    BYOC_EACH(i, Lanes) values[i] = Combine::of(values[i], __shfl_xor_sync(~0u, values[i], distance));
  }
  if constexpr (kGroup > kStep) {
    T* partial = static_cast<T*>(memory);
    __syncthreads();  // the reduction before may still be reading
    BYOC_EACH(i, Lanes) partial[i * blockDim.x + threadIdx.x] = values[i];
    __syncthreads();
    partial += threadIdx.x / kGroup * kGroup + threadIdx.x % kStep;
    BYOC_EACH(i, Lanes) {
      values[i] = partial[i * blockDim.x];
      BYOC_EACH(part, kGroup / kStep - 1) {
        values[i] = Combine::of(values[i], partial[i * blockDim.x + (part + 1) * kStep]);
      }
    }
  }
}

}  // namespace byoc
