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

// `Count` neighbours, which are read as vectors but for the first `Head` and for what is left over.
template <class T, int Count, int Head, int Width>
struct Run {
  static constexpr int kVectors = (Count - Head) / Width, kEnd = Head + kVectors * Width;
  Vector<T, Width> vectors[kVectors];
  T singles[Count];

  // What holds for the first element of a vector holds for all of it.
  template <class Position, class Inside>
  BYOC_DEVICE static Run load(const T* tensor, Position position, Inside inside) {
    Run run;
    BYOC_EACH(k, Count) {
      if (k < Head || k >= kEnd) {
        run.singles[k] = inside(k) ? tensor[position(k)] : T{};
      } else if ((k - Head) % Width == 0) {
        run.vectors[(k - Head) / Width] =
            inside(k) ? Vector<T, Width>::load(tensor + position(k)) : Vector<T, Width>{};
      }
    }
    return run;
  }

  BYOC_DEVICE T operator[](int k) const {
    return k < Head || k >= kEnd ? singles[k] : vectors[(k - Head) / Width][(k - Head) % Width];
  }
};

// Earlier cards may have too little L2 to keep what is asked for.
BYOC_DEVICE void prefetch_to_l2([[maybe_unused]] const void* address) {
#if __CUDA_ARCH__ >= 900
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
#endif
}

// A block's rows, to or from shared memory. They fill whole vectors, unless too few are `left`.
template <int Count, int Threads, class T, class Index>
BYOC_DEVICE void copy_rows(T* to, const T* from, Index left) {
  constexpr int kWords = Count * sizeof(T) / 16;
  if (left >= Count) {
    BYOC_EACH(turn, (kWords + Threads - 1) / Threads) {
      const int i = turn * Threads + threadIdx.x % Threads;
      if (i < kWords) reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
    }
  } else {
#pragma unroll 1
    for (int i = threadIdx.x; i < int(left); i += Threads) to[i] = from[i];
  }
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
// Both are powers of two. `memory` has room for the totals of each warp of the block.
template <class Combine, int Stride, int Count, class T, int Lanes>
BYOC_DEVICE void combine_threads(T (&values)[Lanes], void* memory) {
  constexpr int kGroup = Stride * Count, kStep = Stride > 32 ? Stride : 32;
#pragma unroll
  for (int distance = Stride; distance < kGroup && distance < 32; distance *= 2) {
    BYOC_EACH(i, Lanes) values[i] = Combine::of(values[i], __shfl_xor_sync(~0u, values[i], distance));
  }
  if constexpr (kGroup > kStep) {
    constexpr int kParts = kGroup / kStep, kTotals = Stride * Lanes;
    T* partial = static_cast<T*>(memory) + threadIdx.x / kGroup * kParts * kTotals;
    const unsigned own = threadIdx.x % kGroup, column = own % Stride;
    auto total = [&](int at) {
      T found = partial[at];
      BYOC_EACH(part, kParts - 1) found = Combine::of(found, partial[(part + 1) * kTotals + at]);
      return found;
    };
    __syncthreads();  // the reduction before may still be reading
    if (own % kStep < Stride) {
      BYOC_EACH(i, Lanes) partial[own / kStep * kTotals + i * Stride + column] = values[i];
    }
    __syncthreads();
    if constexpr (Lanes * kParts <= 16) {
      BYOC_EACH(i, Lanes) values[i] = total(i * Stride + column);
    } else {
      // One more barrier costs less than every thread's finding all of its totals.
      for (unsigned at = own; at < kTotals; at += kGroup) partial[at] = total(at);
      __syncthreads();
      BYOC_EACH(i, Lanes) values[i] = partial[i * Stride + column];
    }
  }
}

}  // namespace byoc
