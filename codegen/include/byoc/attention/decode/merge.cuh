// Joins the softmaxes over parts of the keys, in a fixed order: first those of a block's warps,
// then those of a cluster's blocks.
//
// A quad is four columns of a row. The blocks own the quads in turns and push them into the owner's
// shared memory. Each block gets the peak and the sum of every row.
#pragma once

#include "byoc/attention/decode/rows.cuh"

namespace byoc::attention::decode {

struct alignas(8) Weight {
  float peak, sum;
};

// `T` gives kRows, kValueDepth, Out and kGuard. It lies in shared memory.
template <class T>
class Merge {
  static constexpr int kQuads = T::kValueDepth / 4;

  float4 quads_[T::kRows * kQuads + kMostSplits];
  Weight weights_[T::kRows][kMostSplits];
  alignas(16) uint64_t arrived_;

 public:
  // What a warp or a cluster has summed. The padding spreads the rows over the banks.
  struct Part {
    alignas(16) float values[T::kRows][T::kValueDepth + 8];
    Weight weights[T::kRows];

    template <int Count>
    BYOC_DEVICE void set(const float (&sums)[Count], const OnlineSoftmax<T>& softmax) {
#pragma unroll
      for (int half = 0; half * 8 < T::kRows; ++half) {
        float sum = softmax.sums[half] + __shfl_xor_sync(kWholeWarp, softmax.sums[half], 1);
        sum += __shfl_xor_sync(kWholeWarp, sum, 2);
        const int row = threadIdx.x % 32 / 4 + half * 8, column = threadIdx.x % 4 * 2;
        if (row >= T::kRows) continue;
        if (column == 0) weights[row] = {softmax.peak(half), sum};
#pragma unroll
        for (int i = half * 2; i / 4 * 8 < T::kValueDepth; i += 4) {
          *reinterpret_cast<float2*>(&values[row][i / 4 * 8 + column]) = {sums[i], sums[i + 1]};
        }
      }
    }
  };

  BYOC_DEVICE void prepare(const Params& p) {
#if __CUDA_ARCH__ >= 900
    if (p.splits.value == 1) return;
    if (threadIdx.x == 0) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(address(&arrived_)) : "memory");
      asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    }
    __syncwarp();
    asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
  }

  // Before a further round, so that nothing is overwritten while it is read.
  BYOC_DEVICE void prepare_again(const Params& p) {
    __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (p.splits.value > 1) asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
#endif
  }

  // Stores this block's share, into the result unless it is to be `saved`. `part` gives a warp's.
  template <class PartOf>
  BYOC_DEVICE void run(const Params& p, Rows rows, int rank, int round, PartOf part, Part* saved) {
    const int splits = p.splits.value, total = rows.count * kQuads;
    __syncthreads();
#if __CUDA_ARCH__ >= 900
    if (splits > 1) asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#endif
    for (int i = threadIdx.x; i < total; i += blockDim.x) {
      const int row = i / kQuads, quad = i % kQuads;
      float4 values;
      const Weight weight = join<kMostWarps>(
          p, blockDim.x / 32, values, [&](int warp) { return part(warp).weights[row]; },
          [&](int warp) { return reinterpret_cast<const float4*>(part(warp).values[row])[quad]; });
      int owner = i;
      const int turn = p.splits.split(owner);
      send(p, quads_[turn * splits + rank], values, owner);
      for (int to = quad; to < splits; to += kQuads) send(p, weights_[row][rank], weight, to);
    }
    int rest = total - rank + splits - 1;
    const int owned = p.splits.split(rest);
    receive(p, splits * (owned * sizeof(float4) + rows.count * sizeof(Weight)), round);
    for (int turn = threadIdx.x; turn < owned; turn += blockDim.x) {
      const int i = turn * splits + rank, row = i / kQuads;
      float4 values;
      const Weight weight = join<kMostSplits>(
          p, splits, values, [&](int block) { return weights_[row][block]; },
          [&](int block) { return quads_[turn * splits + block]; });
      if (saved) {
        reinterpret_cast<float4*>(saved->values[row])[i % kQuads] = values;
        if (i % kQuads == 0) saved->weights[row] = weight;
      } else {
        store(p, rows.at(p, row), i % kQuads * 4, values, weight.sum);
      }
    }
  }

  // After `run`. All warps of the cluster get the same answer.
  BYOC_DEVICE bool has_peak_below(const Params& p, Rows rows, float power) const {
    const int row = min(int(threadIdx.x % 32), rows.count - 1);
    bool below = true;
    for (int block = 0; block < p.splits.value; ++block) {
      below &= weights_[row][block].peak * p.exponent < power;
    }
    return __any_sync(kWholeWarp, below);
  }

 private:
  BYOC_DEVICE static uint32_t address(const void* shared) {
    return cute::cast_smem_ptr_to_uint(shared);
  }

  // The loops have a fixed length, so that all their loads are in flight together.
  template <int Most, class WeightOf, class ValuesOf>
  BYOC_DEVICE static Weight join(const Params& p, int count, float4& values, WeightOf weight_of,
                                 ValuesOf values_of) {
    Weight whole{kMinusInfinity, 0.0f}, parts[Most];
#pragma unroll
    for (int i = 0; i < Most; ++i) {
      parts[i] = weight_of(min(i, count - 1));
      whole.peak = maximum(whole.peak, parts[i].peak);
    }
    const float origin = whole.peak == kMinusInfinity ? 0.0f : whole.peak;
    values = {};
#pragma unroll
    for (int i = 0; i < Most; ++i) {
      const float factor = hardware_exp2((parts[i].peak - origin) * p.exponent);
      const float4 more = values_of(min(i, count - 1));
      if (i >= count) continue;
      whole.sum += factor * parts[i].sum;
      values.x += factor * more.x, values.y += factor * more.y;
      values.z += factor * more.z, values.w += factor * more.w;
    }
    return whole;
  }

  template <class Value>
  BYOC_DEVICE void send(const Params& p, Value& slot, Value value, int block) {
#if __CUDA_ARCH__ >= 900
    if (p.splits.value > 1) {
      auto there = [block](const void* here) {
        uint32_t to;
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(to) : "r"(address(here)), "r"(block));
        return to;
      };
#define BYOC_PUSH "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes"
      if constexpr (std::is_same_v<Value, Weight>) {
        asm volatile(BYOC_PUSH ".v2.f32 [%0], {%2, %3}, [%1];" ::"r"(there(&slot)),
                     "r"(there(&arrived_)), "f"(value.peak), "f"(value.sum)
                     : "memory");
      } else {
        asm volatile(BYOC_PUSH ".v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(there(&slot)),
                     "r"(there(&arrived_)), "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w)
                     : "memory");
      }
#undef BYOC_PUSH
      return;
    }
#endif
    slot = value;
  }

  BYOC_DEVICE void receive(const Params& p, int bytes, int round) {
#if __CUDA_ARCH__ >= 900
    if (p.splits.value > 1) {
      const uint32_t barrier = address(&arrived_);
      if (threadIdx.x == 0) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                     "r"(bytes)
                     : "memory");
      }
      __syncwarp();
      for (int done = 0; !done;) {
        asm volatile(
            "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
            " selp.b32 %0, 1, 0, p;}"
            : "=r"(done)
            : "r"(barrier), "r"(round)
            : "memory");
      }
      return;
    }
#endif
    __syncthreads();
  }

  BYOC_DEVICE static void store(const Params& p, Row row, int column, float4 values, float sum) {
    using Out = typename T::Out;
    Out* out = const_cast<Out*>(row.in<Out>(p.out));
    const float quad[] = {values.x, values.y, values.z, values.w};
    const Normaliser<T::kGuard> normalised(sum);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      out[(column + i) * p.out.column_stride] = static_cast<Out>(normalised(quad[i]));
    }
  }
};

}  // namespace byoc::attention::decode
