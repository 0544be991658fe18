// What a generated decoder is made of. A word holds packed codes, or a pair of 16-bit floats.
//
// A weight is a struct of `kLines` lines, each `kRuns` runs along K. `fetch` loads a run's words,
// and `decode` makes its values of them; both know whether they run `BesideWgmma`. `kAcrossLines`
// says that the words of neighbouring lines lie together, and not those of neighbouring runs.
#pragma once

#include "byoc/common/checked.cuh"
#include "byoc/common/vector.cuh"
#include "byoc/gemm/packed/params.h"

namespace byoc::packed {

template <int Count>
struct Words {
  uint32_t at[Count];
};

// A part of a word is zero-extended by the load itself, so that nothing waits for it here.
template <int Count, bool BesideWgmma, class T>
BYOC_DEVICE void load_words(uint32_t* to, const T* from) {
  using Word = typename Vector<T, Count>::Word;
  if constexpr (sizeof(Word) <= 4) {
    *to = *reinterpret_cast<const Word*>(from);
  } else if constexpr (BesideWgmma && sizeof(Word) == 16) {
    // A stage reads little of each line, so the next stages' words come to L2 with it.
    asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(from));
  } else {
    // A `bit_cast` of the memory itself would load byte by byte.
    const Word word = *reinterpret_cast<const Word*>(from);
    const auto words = bit_cast<Words<sizeof(Word) / 4>>(word);
#pragma unroll
    for (int i = 0; i < sizeof(Word) / 4; ++i) to[i] = words.at[i];
  }
}

template <class T>
BYOC_DEVICE T lowest(uint32_t word) {
  return bit_cast<T>(static_cast<typename Vector<T, 1>::Word>(word));
}

// A call would cost WGMMA its pipeline, so beside it a failure has no message.
template <bool BesideWgmma>
BYOC_DEVICE void require(bool holds, const char* message) {
  if constexpr (!BesideWgmma) byoc_checked(0, holds, message);
  if (!holds) __trap();
}

// `Sign` is 0x80 for a signed byte.
template <int Byte, uint32_t Sign>
BYOC_DEVICE float byte_as_float(uint32_t word) {
  const uint32_t bits = __byte_perm(word ^ Sign * 0x01010101, 0x4b000000, 0x7440 + Byte);
  return bit_cast<float>(bits) - (0x1p23f + Sign);
}

// A byte of each word, as the low byte of each half; then `& Keep ^ Flip` as one instruction.
template <uint32_t Selector, uint32_t Keep, uint32_t Flip>
BYOC_DEVICE uint32_t fields(uint32_t first, uint32_t second) {
  uint32_t pair = __byte_perm(first, second, Selector);
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(pair) : "n"(Keep), "n"(Flip));
  return pair;
}

template <class T>
BYOC_DEVICE uint32_t pair_of(float low, float high) {
  return bit_cast<uint32_t>(make_pair<T>(low, high));
}

// Each rounds, and none fuses with the next.
#define BYOC_OF_PAIRS(name, intrinsic)                                               \
  template <class T, class... Pairs>                                                 \
  BYOC_DEVICE uint32_t name(Pairs... pairs) {                                        \
    using Two = std::conditional_t<std::is_same_v<T, f16>, __half2, __nv_bfloat162>; \
    return bit_cast<uint32_t>(intrinsic(bit_cast<Two>(pairs)...));                   \
  }
BYOC_OF_PAIRS(add_pairs, __hadd2_rn)
BYOC_OF_PAIRS(subtract_pairs, __hsub2_rn)
BYOC_OF_PAIRS(multiply_pairs, __hmul2_rn)
BYOC_OF_PAIRS(multiply_add_pairs, __hfma2)
#undef BYOC_OF_PAIRS

}  // namespace byoc::packed
