// A warp's stage: lines of 128 bytes in shared memory, whose 16-byte chunks are swizzled.
#pragma once

#include "byoc/gemm/thin/params.h"
#include "byoc/sm80/copy.cuh"

namespace byoc::thin {

constexpr int kChunk = 8;  // elements

BYOC_DEVICE int chunk_at(int line, int chunk) {
  return line * kDepthBytes + (chunk ^ (line & 7)) * 16;
}

// Four matrices of 8 x 8. Each lane names one of their rows.
BYOC_DEVICE void load_matrices(uint32_t (&to)[4], const uint8_t* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(cute::cast_smem_ptr_to_uint(row))
               : "memory");
}

// A lane's part in copying the first `lines` rows of a matrix, one step at a time.
template <class Element, int MostLines>
class LineCopier {
 public:
  LineCopier() = default;
  BYOC_DEVICE LineCopier(const Element* from, int64_t leading, int lines)
      : from_(from + first() * leading), stride_(4 * leading), lines_(lines - first()) {}

  // What lies past K is zero.
  BYOC_DEVICE void copy(uint8_t* to, int depth, int k) const {
    const int chunk = threadIdx.x % 8, bytes = depth + chunk * kChunk < k ? 16 : 0;
    const Element* from = from_ + (bytes ? depth + chunk * kChunk : 0);
#pragma unroll
    for (int i = 0; i < MostLines; i += 4, from += stride_) {
      uint8_t* line = to + i / 8 * 8 * kDepthBytes + chunk_at(first() + i % 8, chunk);
      if (i < lines_) copy_async(line, from, bytes);
    }
  }

 private:
  BYOC_DEVICE static int first() { return threadIdx.x % 32 / 8; }

  const Element* from_;
  int64_t stride_;
  int lines_;
};

BYOC_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups of copies but the latest, of which there are some.
template <int Least = 1, int Most = kMostStages>
BYOC_DEVICE void wait_for_all_but(int latest) {
  constexpr int kMiddle = (Least + Most) / 2;
  if constexpr (Least == Most) {
    asm volatile("cp.async.wait_group %0;" ::"n"(Most) : "memory");
  } else if (latest <= kMiddle) {
    wait_for_all_but<Least, kMiddle>(latest);
  } else {
    wait_for_all_but<kMiddle + 1, Most>(latest);
  }
}

// L2 is coherent, so this is right even while an earlier kernel writes there.
BYOC_DEVICE void prefetch_to_l2([[maybe_unused]] const void* from, [[maybe_unused]] int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

}  // namespace byoc::thin
