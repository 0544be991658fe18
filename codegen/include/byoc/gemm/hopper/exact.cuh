// fp32 accuracy from three TF32 products: each number is a high part and a low one, and only the
// product of two low parts is left out.
//
// The operand on the instruction's rows is taken apart in the consumers' registers. The one on its
// columns must lie in shared memory, K-major, so the warps beside the producer prepare it there.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "byoc/gemm/hopper/tile.cuh"

namespace byoc::hopper {

constexpr int kPreparingWarps = 3;
// An operand that is not K-major arrives in squares of 32 lines.
constexpr int kSquareBytes = 32 * kDepthBytes;

BYOC_DEVICE int swizzled_offset(int line, int byte) {
  return line * kDepthBytes + (byte ^ (line & 7) * 16);
}

// What a tensor core reads of a number.
BYOC_DEVICE float truncated(float value) {
  return __uint_as_float(__float_as_uint(value) & 0xffffe000);
}

// The columns' operand of a stage. It serves as its own high part, and the low one ends the stage.
template <class T>
struct ExactColumns {
  static constexpr bool kKMajor = T::kSwapped ? T::kAKMajor : T::kBKMajor;
  static constexpr int kHigh = T::kSwapped ? 0 : T::kABytes, kLow = T::kStageBytes - T::kLowBytes;

  BYOC_DEVICE static void prepare(uint8_t* stage, int warp) {
    const int lane = threadIdx.x % 32;
    asm volatile("" ::: "memory");
    if constexpr (kKMajor) {
      constexpr int kPassBytes = kPreparingWarps * 32 * 16;
      constexpr int kPasses = (T::kLowBytes + kPassBytes - 1) / kPassBytes;
      const int first = (warp * 32 + lane) * 16;
      auto inside = [&](int pass) {
        return (pass + 1) * kPassBytes <= T::kLowBytes || first + pass * kPassBytes < T::kLowBytes;
      };
      float4 quads[kPasses];
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (inside(pass)) quads[pass] = quad(stage + kHigh + first + pass * kPassBytes);
      }
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        if (inside(pass)) put<false>(stage + first + pass * kPassBytes, quads[pass]);
      }
    } else {
      // A warp transposes a square in place, with a lane for each of its columns.
#pragma unroll 1
      for (int square = warp; square < T::kLowBytes / kSquareBytes; square += kPreparingWarps) {
        uint8_t* at = stage + square * kSquareBytes;
        float v[32];
#pragma unroll
        for (int k = 0; k < 32; ++k) {
          v[k] = *reinterpret_cast<const float*>(at + kHigh + swizzled_offset(k, lane * 4));
        }
        __syncwarp();
#pragma unroll
        for (int k = 0; k < 32; k += 4) {
          put<true>(at + swizzled_offset(lane, k * 4), {v[k], v[k + 1], v[k + 2], v[k + 3]});
        }
      }
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
  }

  // `IsNew`: the stage does not hold the values at `at` yet.
  template <bool IsNew>
  BYOC_DEVICE static void put(uint8_t* at, float4 v) {
    quad(at + kLow) = {low(v.x), low(v.y), low(v.z), low(v.w)};
    if (IsNew || (isnan(v.x) | isnan(v.y) | isnan(v.z) | isnan(v.w))) {
      quad(at + kHigh) = {quieted(v.x), quieted(v.y), quieted(v.z), quieted(v.w)};
    }
  }

 private:
  BYOC_DEVICE static float4& quad(uint8_t* at) { return *reinterpret_cast<float4*>(at); }

  // With half of a TF32 unit added, so that the tensor core rounds it.
  BYOC_DEVICE static float low(float value) {
    return __uint_as_float(__float_as_uint(value - truncated(value)) + 0x1000);
  }

  // A NaN with nothing but low bits would be read as an infinity. A sum sets a high one.
  BYOC_DEVICE static float quieted(float value) { return __fadd_rn(value, 0.f); }
};

// Tensor cores round sums towards zero, so the high parts' products are summed for one stage only
// and then added in fp32. The cross terms are too small for that to matter, and have their own sum.
template <class T>
class ExactAccumulators : public Accumulators<T> {
  using Base = Accumulators<T>;
  using Columns = ExactColumns<T>;
  using Base::kParts, Base::kPartRegisters, Base::kSteps, Base::pin, Base::values;
  static constexpr int kFragments = kParts * kSteps * 4;

  float cross_[T::kRegisters] = {};

 public:
  // `done_reading` runs as soon as the stage before this one is free.
  template <class Done>
  BYOC_DEVICE void multiply(const uint8_t* stage, int team, Done done_reading) {
    float whole[kFragments], high[kFragments], low[kFragments], partial[T::kRegisters];
    load(whole, stage, team);
    cute::warpgroup_wait<0>();
    pin(whole);
    // Three eighths of a TF32 unit or more round to about the nearest, so the product of the low
    // parts has no bias. This neither overflows nor moves a TF32 number, and it quiets a NaN.
#pragma unroll
    for (int i = 0; i < kFragments; ++i) high[i] = __fmul_rz(whole[i], 0x1.0018p0f);
    const uint32_t address = descriptor_address(stage);
    pin(high), Base::begin(partial);
    issue(partial, high, address, Columns::kHigh, /*accumulate=*/false);
    cute::warpgroup_commit_batch();
#pragma unroll
    for (int i = 0; i < kFragments; ++i) low[i] = whole[i] - truncated(high[i]);
    done_reading();
    pin(low), Base::begin(cross_);
    issue(cross_, low, address, Columns::kHigh, true);
    cute::warpgroup_commit_batch();
    issue(cross_, high, address, Columns::kLow, true);
    cute::warpgroup_commit_batch();
    cute::warpgroup_wait<2>();
    pin(partial);
#pragma unroll
    for (int i = 0; i < T::kRegisters; ++i) values[i] += partial[i];
    // The next stage's rows then load into the low parts' registers, beside the last product.
    pin(values), cute::warpgroup_wait<1>();
  }

  BYOC_DEVICE void wait() {
    cute::warpgroup_wait<0>();
    pin(cross_);
    // An infinite operand makes NaN of the cross terms, and the high parts alone are right.
    // Towards zero, the sum cannot carry the largest number over the edge.
#pragma unroll
    for (int i = 0; i < T::kRegisters; ++i) {
      values[i] = __fadd_rz(values[i], isfinite(values[i]) ? cross_[i] : 0.f);
    }
  }

 private:
  // This warp's 16 rows of each part, in the register order of WGMMA's first operand.
  BYOC_DEVICE static void load(float (&to)[kFragments], const uint8_t* stage, int team) {
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16;
    asm volatile("" ::: "memory");
#pragma unroll
    for (int i = 0; i < kFragments; i += 4) {
      const uint8_t* block = stage + Base::rows_offset(team, i / 4 / kSteps);
      const int step = i / 4 % kSteps;
      if constexpr (T::kSwapped ? T::kBKMajor : T::kAKMajor) {
        const uint8_t* line = block + swizzled_offset(row + lane % 16, step * 32 + lane / 16 * 16);
        auto* r = reinterpret_cast<uint32_t*>(to + i);
        cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(line), r[0], r[1],
                                      r[2], r[3]);
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int within =
              swizzled_offset(j / 2 * 4 + lane % 4, (row % 32 + j % 2 * 8 + lane / 4) * 4);
          to[i + j] = *reinterpret_cast<const float*>(block + row / 32 * kSquareBytes +
                                                      step * 8 * kDepthBytes + within);
        }
      }
    }
  }

  BYOC_DEVICE static void issue(float* sums, const float* rows, uint32_t stage, int offset,
                                bool accumulate) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const uint64_t columns = Base::template descriptor<true>(stage, offset, step);
      const auto scale = accumulate || step ? gmma::ScaleOut::One : gmma::ScaleOut::Zero;
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        auto a = [&](int i) { return __float_as_uint(rows[(part * kSteps + step) * 4 + i]); };
        with_registers(
            [&](auto&... d) { T::Atom::fma(a(0), a(1), a(2), a(3), columns, d..., scale); },
            sums + part * kPartRegisters, std::make_integer_sequence<int, kPartRegisters>{});
      }
    }
  }
};

}  // namespace byoc::hopper
