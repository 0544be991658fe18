// The left operand of the kernel for a few rows: as it lies in memory, or behind a norm.
//
// `prefetch` comes before the wait for earlier kernels, `begin` behind it, and `finish` once the
// first stages are on their way. A warp's `load` fills its part of a stage, and `chunk` says where
// eight elements of a row are.
#pragma once

#include "byoc/common/epilogue.cuh"
#include "byoc/common/vector.cuh"
#include "byoc/gemm/thin/stage.cuh"

namespace byoc::thin {

// The rows pass through the stages, beside the weights.
template <class Element, int TileM>
struct StreamedRows {
  const Params& p;
  LineCopier<Element, TileM> copier;

  BYOC_DEVICE StreamedRows(const Params& p, uint8_t*)
      : p(p), copier(static_cast<const Element*>(p.a), p.a_leading, p.m) {}
  BYOC_DEVICE void prefetch() const {}
  BYOC_DEVICE void begin() const {}
  BYOC_DEVICE void finish() const {}

  BYOC_DEVICE void load(uint8_t* stage, int depth) const { copier.copy(stage, depth, p.k); }

  BYOC_DEVICE const uint8_t* chunk(const uint8_t* stage, int row, int, int chunk) const {
    return stage + chunk_at(row, chunk);
  }
};

template <class Norm, class List = typename Norm::Inputs, class Indices = typename Norm::Indices>
struct NormalisedRows;

// Each block normalises all rows once, and keeps them. `Norm` is an epilogue of the quotient.
template <class Norm, class... Kinds, int... I>
struct NormalisedRows<Norm, InputList<Kinds...>, std::integer_sequence<int, I...>> {
  using Element = typename Norm::Out;
  using Chunk = Vector<Element, kChunk>;

  const Params& p;
  float* sums;  // of each warp, for the mean and for the variance
  uint8_t* rows;
  int padded_k, pitch;
  int team, own_row, first;  // `team` threads share a row, and this one's chunks start at `first`

  BYOC_DEVICE NormalisedRows(const Params& p, uint8_t* memory)
      : p(p),
        sums(reinterpret_cast<float*>(memory)),
        rows(memory + 2 * kWarps * sizeof(float)),
        padded_k((p.k + kStepDepth - 1) / kStepDepth * kStepDepth),
        pitch(padded_k * sizeof(Element) + 16),  // which puts eight rows in different banks
        team(kThreads >> (32 - __clz(p.m - 1))),
        own_row(threadIdx.x >> (31 - __clz(team))),
        first((threadIdx.x & (team - 1)) * kChunk) {}

  BYOC_DEVICE void prefetch() const {
    if (threadIdx.x == 0 && blockIdx.x == 0) {
      (prefetch_to_l2(p.norm.operands[I], p.k * sizeof(typename Kinds::Type)), ...);
    }
  }

  BYOC_DEVICE void begin() const {
    const Element* from = static_cast<const Element*>(p.a) + own_row * p.a_leading;
#pragma unroll 1
    for (int at = first; own_row < p.m && at < padded_k; at += team * kChunk) {
      const int bytes = at < p.k ? 16 : 0;
      copy_async(reinterpret_cast<uint8_t*>(own(at)), from + (bytes ? at : 0), bytes);
    }
    (copy_operand<I, typename Kinds::Type>(), ...);
    commit_copies();
  }

  BYOC_DEVICE void finish() const {
    wait_for_all_but(p.stages);
    float mean = 0;
    if constexpr (Norm::kCentred) mean = average(sums + kWarps, [](float x) { return x; });
    const float variance = average(sums, [&](float x) { return (x - mean) * (x - mean); });
    const float scale = rsqrtf(variance + p.norm.epsilon);
    for_own_chunks([&](int at) { normalise(at, mean, scale); });
    __syncthreads();
  }

  BYOC_DEVICE void load(uint8_t*, int) const {}

  BYOC_DEVICE const uint8_t* chunk(const uint8_t*, int row, int depth, int chunk) const {
    return rows + row * pitch + depth * sizeof(Element) + chunk * 16;
  }

 private:
  BYOC_DEVICE Element* own(int at) const {
    return reinterpret_cast<Element*>(rows + own_row * pitch) + at;
  }

  template <int Index, class T>
  BYOC_DEVICE T* operand() const {
    constexpr int kBefore = (0 + ... + (I < Index ? sizeof(typename Kinds::Type) : 0));
    return reinterpret_cast<T*>(rows + p.m * pitch + p.k * kBefore);
  }

  template <int Index, class T>
  BYOC_DEVICE void copy_operand() const {
    auto* to = reinterpret_cast<uint8_t*>(operand<Index, T>());
#pragma unroll 1
    for (int at = threadIdx.x * 16; at < p.k * int{sizeof(T)}; at += kThreads * 16) {
      copy_async(to + at, static_cast<const uint8_t*>(p.norm.operands[Index]) + at, 16);
    }
  }

  template <class... Vectors>
  BYOC_DEVICE static Chunk normalised(Chunk x, float mean, float scale, Vectors... operands) {
    float results[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float quotient = (static_cast<float>(x[i]) - mean) * scale;
      results[i] = Norm::apply(&quotient, operands[i]...);
    }
    return Chunk::of([&](int i) { return results[i]; });
  }

  BYOC_DEVICE void normalise(int at, float mean, float scale) const {
    normalised(Chunk::load(own(at)), mean, scale,
               Vector<typename Kinds::Type, kChunk>::load(
                   operand<I, typename Kinds::Type>() + at)...)
        .store(own(at));
  }

  template <class Visit>
  BYOC_DEVICE void for_own_chunks(Visit visit) const {
    if (own_row >= p.m) return;
#pragma unroll 2
    for (int at = first; at < p.k; at += team * kChunk) visit(at);
  }

  // Over this thread's row. Its barrier also shows every thread the operands.
  template <class Term>
  BYOC_DEVICE float average(float* of_warps, Term term) const {
    float sum = 0;
    for_own_chunks([&](int at) {
      const Chunk x = Chunk::load(own(at));
#pragma unroll
      for (int i = 0; i < kChunk; ++i) sum += term(static_cast<float>(x[i]));
    });
    for (int apart = min(team, 32) / 2; apart; apart /= 2) sum += __shfl_xor_sync(~0u, sum, apart);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = sum;
    __syncthreads();
    if (team > 32) {
      sum = 0;
#pragma unroll 4
      for (int i = 0; i < team / 32; ++i) sum += of_warps[own_row * team / 32 + i];
    }
    return sum / p.k;
  }
};

}  // namespace byoc::thin
