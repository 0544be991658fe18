// Conversions and the functions that generated epilogues call. All compute in fp32.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "byoc/common/params.h"

namespace byoc {

using f16 = __half;
using bf16 = __nv_bfloat16;
using e4m3 = __nv_fp8_e4m3;
using e5m2 = __nv_fp8_e5m2;

template <class T>
constexpr bool kIsFp8 = std::is_same_v<T, e4m3> || std::is_same_v<T, e5m2>;

template <class To, class From>
BYOC_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Two neighbours in a row, which move as one word.
template <class T>
struct alignas(2 * sizeof(T)) Pair {
  T at[2];
};

template <class T, class Value>
BYOC_DEVICE Pair<T> make_pair(Value first, Value second) {
  if constexpr (std::is_same_v<T, Value>) {
    return {{first, second}};
  } else if constexpr (std::is_same_v<T, f16>) {
    return bit_cast<Pair<T>>(__floats2half2_rn(first, second));
  } else if constexpr (std::is_same_v<T, bf16>) {
    return bit_cast<Pair<T>>(__floats2bfloat162_rn(first, second));
  } else {
    return {{static_cast<T>(first), static_cast<T>(second)}};
  }
}

template <class T>
BYOC_DEVICE float round_to(float x) {
  return static_cast<float>(static_cast<T>(x));
}

// Unlike fmaxf and fminf, these keep a NaN, as NumPy does.
BYOC_DEVICE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
BYOC_DEVICE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
BYOC_DEVICE int maximum(int a, int b) { return max(a, b); }
BYOC_DEVICE int minimum(int a, int b) { return min(a, b); }
BYOC_DEVICE long maximum(long a, long b) { return a < b ? b : a; }
BYOC_DEVICE long minimum(long a, long b) { return b < a ? b : a; }

BYOC_DEVICE float hardware_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// 1 / (1 + 2^x), to a few fp32 roundings. Hardware tanh is cheaper, but loses the lower tail.
BYOC_DEVICE float logistic2(float x) {
  float y = 1.0f + hardware_exp2(x);
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
  return y;
}

constexpr float kLog2E = 1.4426950409f;
constexpr float kSqrt2 = 1.4142135624f;

// Right to the rounding of fp16 and bf16.
BYOC_DEVICE float fast_exp(float x) { return hardware_exp2(kLog2E * x); }

BYOC_DEVICE float sigmoid(float x) { return logistic2(-kLog2E * x); }
BYOC_DEVICE float silu(float x) { return x * sigmoid(x); }
BYOC_DEVICE float gelu(float x) { return 0.5f * x * erfcf(x * (-0.5f * kSqrt2)); }

BYOC_DEVICE float gelu_tanh(float x) {
  constexpr float linear = -2.0f * 0.7978845608f * kLog2E;
  return x * logistic2(x * fmaf(x * x, linear * 0.044715f, linear));
}

template <int Count>
BYOC_DEVICE float polynomial(float t, const float (&coefficients)[Count]) {
  float sum = coefficients[0];
#pragma unroll
  for (int i = 1; i < Count; ++i) sum = fmaf(sum, t, coefficients[i]);
  return sum;
}

// The normal distribution's mass above t, for t in [0, kTailEnd], as two to the power of a
// polynomial. The error is relative, so the far tail is right too. scripts/fit_erf.py makes
// the coefficients and prints the error.
constexpr float kTailEnd = 14.0f;
BYOC_DEVICE float normal_tail(float t) {
  return hardware_exp2(polynomial(
      t, {3.33146800e-08f, -2.08258257e-06f, 5.55623874e-05f, -8.36821665e-04f, 8.00549011e-03f,
          -5.27686913e-02f, -4.59593889e-01f, -1.15100760e+00f, -1.0f}));
}

// An fp16 GELU runs out of range much sooner, so a shorter polynomial serves it.
constexpr float kFp16TailEnd = 6.0f;
BYOC_DEVICE float fp16_normal_tail(float t) {
  return hardware_exp2(polynomial(t, {-3.33188590e-04f, 5.95008558e-03f, -4.86476988e-02f,
                                      -4.63571212e-01f, -1.14942681e+00f, -1.00010360e+00f}));
}

// These two are right to the rounding of fp16 and bf16, not of fp32.
template <class Result>
BYOC_DEVICE float fast_gelu(float x) {
  constexpr bool kShort = std::is_same_v<Result, f16>;
  float t = fminf(fabsf(x), kShort ? kFp16TailEnd : kTailEnd);
  // The product makes a NaN of minus infinity, as the exact formula does.
  return fmaf(-t, kShort ? fp16_normal_tail(t) : normal_tail(t), x * float(x > 0.0f));
}

BYOC_DEVICE float fast_erf(float x) {
  float t = minimum(fabsf(x) * kSqrt2, kTailEnd);
  // Near zero the subtraction would cancel, and erf is a straight line there.
  return t < 0x1p-7f ? 1.1283791671f * x : copysignf(fmaf(-2.0f, normal_tail(t), 1.0f), x);
}

}  // namespace byoc
