// Tiles of Q, K and V in shared memory, and a warp's two products of them on mma.sync.
#pragma once

#include "byoc/attention/softmax.cuh"
#include "byoc/sm80/mma.cuh"

namespace byoc::attention {

// `Rows` by `Depth` elements in shared memory. Padding spreads a column over the banks, or else
// TMA's swizzle does: the rows' first 128 bytes, then their next, each permuted by its row.
template <class Element, int Rows, int Depth, bool Aligned, int Threads, bool Swizzled = false>
struct Panel {
  static constexpr int kSize = sizeof(Element);
  static constexpr int kColumns = (Depth + 15) / 16 * 16;
  static constexpr int kPitch =
      Swizzled ? (kColumns * kSize + 127) / 128 * 128 : kColumns * kSize + 16;

  alignas(16) uint8_t bytes[Rows * kPitch];

  BYOC_DEVICE static unsigned place(unsigned row, unsigned byte) {
    if constexpr (!Swizzled) return row * kPitch + byte;
    return byte / 128 * Rows * 128 + row * 128 + (byte % 128 ^ row % 8 * 16);
  }

  // What lies outside the matrix, which has `rows`, becomes zeros. Unrolled, a `Rare` load would
  // hold registers for its addresses throughout.
  template <bool Rare = false>
  BYOC_DEVICE void load(const View& view, const Element* matrix, int first, int rows) {
    constexpr int kWidth = Aligned ? 16 / kSize : 1, kPieces = kColumns / kWidth;
    constexpr int kPasses = (Rows * kPieces + Threads - 1) / Threads;
#pragma unroll(Rare ? 2 : Aligned ? kPasses : 8)
    for (int pass = 0; pass < kPasses; ++pass) {
      const unsigned index = pass * Threads + threadIdx.x % Threads;
      const int row = index / kPieces, column = index % kPieces * kWidth;
      if (row >= Rows) continue;
      const bool inside = first + row < rows && column < Depth;
      const Element* from =
          matrix + (first + row) * view.row_stride + column * (Aligned ? 1 : view.column_stride);
      uint8_t* to = bytes + place(row, column * kSize);
      if constexpr (Aligned) {
        copy_async(to, inside ? from : matrix, inside ? 16 : 0);
      } else {
        *reinterpret_cast<Element*>(to) = inside ? *from : Element(0.0f);
      }
    }
  }

  BYOC_DEVICE const cute::uint128_t& at(int row, int byte) const {
    return *reinterpret_cast<const cute::uint128_t*>(bytes + place(row, byte));
  }

  // 16 rows by 32 bytes, in the register order of mma.sync's first operand.
  BYOC_DEVICE void along_rows(int row, int step, uint32_t (&r)[4]) const {
    const int lane = threadIdx.x % 32;
    cute::SM75_U32x4_LDSM_N::copy(at(row + lane % 16, step * 32 + lane / 16 * 16), r[0], r[1], r[2],
                                  r[3]);
  }

  // The same of the transpose. For fp32, a step's eight keys come in the order in which a thread
  // holds their weights: the even ones, then the odd ones.
  BYOC_DEVICE void along_columns(int column, int step, uint32_t (&r)[4]) const {
    const int lane = threadIdx.x % 32;
    if constexpr (kSize == 2) {
      cute::SM75_U16x8_LDSM_T::copy(
          at(step * 16 + lane / 16 * 8 + lane % 8, column * 2 + lane / 8 % 2 * 16), r[0], r[1],
          r[2], r[3]);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = step * 8 + lane % 4 * 2 + i / 2, word = column + i % 2 * 8 + lane / 4;
        r[i] = *reinterpret_cast<const uint32_t*>(bytes + place(key, word * 4));
      }
    }
  }
};

// Adds one step of a product to each 16 columns of `sums`. `right` reads those of the operand.
// `T` gives Element, Atom and kTf32.
template <class T, int Count, class Right>
BYOC_DEVICE void multiply_step(float (&sums)[Count], const uint32_t (&left)[4], Right right) {
  sm80::Fragment<typename T::Element, T::kTf32> a, b;
  a.set(left);
#pragma unroll
  for (int i = 0; i < Count; i += 8) {
    uint32_t raw[4];
    right(i * 2, raw);
    b.set(raw);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      a.template multiply<typename T::Atom>(reinterpret_cast<float (&)[4]>(sums[i + half * 4]), b,
                                            half);
    }
  }
}

// Of the 16 queries from `row` on.
template <class T, class Queries, class Keys>
BYOC_DEVICE void add_scores(float (&scores)[T::kTileN / 2], const Queries& q, int row,
                            const Keys& k) {
#pragma unroll(Keys::kSize == 2 ? 8 : 2)
  for (int step = 0; step < (T::kDepth * Keys::kSize + 31) / 32; ++step) {
    uint32_t left[4];
    q.along_rows(row, step, left);
    multiply_step<T>(scores, left, [&](int first, auto& r) { k.along_rows(first, step, r); });
  }
}

template <class T, class Values>
BYOC_DEVICE void add_values(float (&values)[Values::kColumns / 2],
                            const float (&weights)[T::kTileN / 2], const Values& v) {
#pragma unroll
  for (int step = 0; step < T::kTileN * Values::kSize / 32; ++step) {
    uint32_t left[4];
    if constexpr (Values::kSize == 2) {
      pack_weights<typename T::Element>(weights + step * 8, left);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) left[i] = __float_as_uint(weights[step * 4 + i % 2 * 2 + i / 2]);
    }
    multiply_step<T>(values, left, [&](int first, auto& r) { v.along_columns(first, step, r); });
  }
}

}  // namespace byoc::attention
