// The shape of a Hopper GEMM kernel, and one warp group's share of a tile's arithmetic.
#pragma once

#include "byoc/gemm/epilogue.cuh"
#include "byoc/sm90/wgmma.cuh"

namespace byoc::hopper {

namespace gmma = cute::SM90::GMMA;

enum class Schedule {
  kSingle,       // one consumer warp group
  kCooperative,  // two, each with half of a tile's rows, or three with 64 each
  kPingpong,     // two on alternate tiles, so one's epilogue hides behind the other's MMAs
  kSwapped,      // one, computing the transpose: N fills the instruction's 64 rows, M may be 8
};

template <class Source, class = void>
constexpr bool kHasLoader = false;
template <class Source>
constexpr bool kHasLoader<Source, std::void_t<typename Source::template Loader<64, 32>>> = true;

// The warp groups of a source that has a `produce` of its own.
template <class Source, class = void>
constexpr int kDecodersOf = 0;
template <class Source>
constexpr int kDecodersOf<Source, std::void_t<decltype(Source::kDecoders)>> = Source::kDecoders;

// `Config` gives Atom, ElementA, kTileM, kTileN, kSchedule, kAKMajor, kBKMajor, kGroups,
// Scheduler, Source, kExact (see exact.cuh) and kStoreColumns: the width of a TMA store.
template <class Config, class EpilogueType>
struct Traits : Config {
  using Epilogue = EpilogueType;
  using Params = ParamsOf<Config>;
  using Config::kExact;
  using Config::kSchedule;
  using Config::kTileM;
  using Config::kTileN;
  using Element = typename Config::ElementA;
  using Acc = std::conditional_t<std::is_integral_v<Element>, int, float>;

  static constexpr bool kSwapped = kSchedule == Schedule::kSwapped;
  static constexpr bool kPingpong = kSchedule == Schedule::kPingpong;
  static constexpr int kProducts = Epilogue::kProducts;
  // The warp groups on one tile.
  static constexpr int kTeams = kSchedule != Schedule::kCooperative ? 1 : kTileM == 192 ? 3 : 2;
  static constexpr int kConsumers = kPingpong ? 2 : kTeams;
  static constexpr int kCopiers = kHasLoader<typename Config::Source> ? 96 : 0;
  static constexpr int kDecoders = kDecodersOf<typename Config::Source>;
  static constexpr bool kPrepares = kExact && !kDecoders;
  static_assert(!(kExact && kCopiers), "both need the warps beside the producer");
  // setmaxnreg works on whole warp groups; one consumer has registers enough without it.
  static constexpr int kProducers = kDecoders                              ? kDecoders * 128
                                    : kConsumers > 1 || kExact || kCopiers ? 128
                                                                           : 32;
  static constexpr int kThreads = kConsumers * 128 + kProducers;
  static constexpr int kProducerRegisters = kDecoders                   ? (kDecoders > 1 ? 72 : 88)
                                            : kConsumers == 3 || kExact ? 56
                                                                        : 40;
  static constexpr int kConsumerRegisters = kDecoders         ? (kDecoders > 1 ? 184 : 208)
                                            : kConsumers == 3 ? 152
                                            : kExact          ? 224
                                                              : 232;
  static_assert(!kDecoders || kConsumers == 1 || (kConsumers == 2 && kDecoders <= 2));

  // A warp group's accumulators: blocks of 64 rows, each `kWidth` columns wide per product.
  static constexpr int kBlocks = (kSwapped ? kTileN : kTileM / kTeams) / 64;
  static constexpr int kWidth = kSwapped ? kTileM : kTileN;
  static constexpr int kRegisters = kBlocks * kProducts * kWidth / 2;

  static constexpr int kDepth = kDepthBytes / sizeof(Element);
  static constexpr int kABytes = kTileM * kDepthBytes;
  static constexpr int kBBytes = kTileN * kDepthBytes;
  static constexpr int kLowBytes = !kExact ? 0 : kSwapped ? kABytes : kProducts * kBBytes;
  static constexpr int kStageBytes = kABytes + kProducts * kBBytes + kLowBytes;
  // Each consumer warp has two.
  static constexpr int kStoreBufferBytes =
      16 * Config::kStoreColumns * sizeof(typename Epilogue::Out);
  static constexpr int kStoreBytes = kConsumers * 4 * 2 * kStoreBufferBytes;

  // The left matrix, each right one, each output, then the edges of the left and the right ones.
  static constexpr int kFirstOutputMap = 1 + Config::kGroups * kProducts;
  static constexpr int kFirstEdgeMap = kFirstOutputMap + Config::kGroups;
  using Maps = TensorMaps<kFirstEdgeMap + kFirstOutputMap>;
};

template <class T>
struct Accumulators {
  using Acc = typename T::Acc;
  Acc values[T::kRegisters] = {};

  // `index` counts as WGMMA does: four registers for each eight columns.
  BYOC_DEVICE Acc at(int block, int product, int index) const {
    return values[(block * T::kProducts + product) * (T::kWidth / 2) + index];
  }

  // Starts the MMAs of the stage at shared address `stage`.
  BYOC_DEVICE void multiply(uint32_t stage, int team) {
    begin(values);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        issue(values + part * kPartRegisters, stage, team, part, step, true);
      }
    }
    cute::warpgroup_commit_batch();
  }

  // FP8 tensor cores keep about 14 bits of a sum, so each stage is summed apart and then added
  // in fp32. `done_reading` runs as soon as the stage is free.
  template <class Done>
  BYOC_DEVICE void multiply_and_promote(uint32_t stage, int team, Done done_reading) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      Acc partial[kPartRegisters];
      begin(partial);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) issue(partial, stage, team, part, step, step > 0);
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<0>();
      pin(partial);
      if (part == kParts - 1) done_reading();
#pragma unroll
      for (int i = 0; i < kPartRegisters; ++i) values[part * kPartRegisters + i] += partial[i];
    }
  }

  BYOC_DEVICE void wait() {
    cute::warpgroup_wait<0>();
    pin(values);
  }

 protected:
  // One instruction covers a part. Gate and up lie side by side in it, unless swapped.
  static constexpr int kParts = T::kBlocks * (T::kSwapped ? T::kProducts : 1);
  static constexpr int kPartRegisters = T::kRegisters / kParts;
  static constexpr int kSteps = kDepthBytes / 32;
  static constexpr int kBlockBytes = 64 * kDepthBytes;
  using Register = std::remove_extent_t<typename T::Atom::CRegisters>;
  static_assert(std::extent_v<typename T::Atom::CRegisters> == kPartRegisters);

  // Keeps the compiler from moving reads or writes of the registers across this point.
  template <int Count>
  BYOC_DEVICE static void pin(Acc (&registers)[Count]) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      cute::warpgroup_fence_operand(reinterpret_cast<Register&>(registers[i]));
    }
  }

  template <int Count>
  BYOC_DEVICE static void begin(Acc (&registers)[Count]) {
    pin(registers);
    cute::warpgroup_arrive();
  }

  // 64 of M or N make a block.
  template <bool KMajor>
  BYOC_DEVICE static uint64_t descriptor(uint32_t stage, int offset, int step) {
    constexpr uint32_t leading = KMajor ? 1 : kBlockBytes >> 4;
    uint32_t low =
        (stage >> 4) + ((offset + step * (KMajor ? 32 : 16 * 128)) >> 4) + (leading << 16);
    return kSwizzledDescriptor | low;
  }

  // Where a stage holds the 64 rows of a part's instructions.
  BYOC_DEVICE static int rows_offset(int team, int part) {
    if constexpr (!T::kSwapped) return (team * T::kBlocks + part) * kBlockBytes;
    return T::kABytes + part % T::kProducts * T::kBBytes + part / T::kProducts * kBlockBytes;
  }

  BYOC_DEVICE static void issue(Acc* registers, uint32_t stage, int team, int part, int step,
                                bool accumulate) {
    uint64_t rows, columns;
    if constexpr (T::kSwapped) {
      rows = descriptor<T::kBKMajor>(stage, rows_offset(team, part), step);
      columns = descriptor<T::kAKMajor>(stage, 0, step);
    } else {
      rows = descriptor<T::kAKMajor>(stage + team * T::kBlocks * kBlockBytes, part * kBlockBytes,
                                     step);
      columns = descriptor<T::kBKMajor>(stage, T::kABytes, step);
    }
    auto scale = accumulate ? gmma::ScaleOut::One : gmma::ScaleOut::Zero;
    with_registers([&](auto&... d) { T::Atom::fma(rows, columns, d..., scale); },
                   reinterpret_cast<Register*>(registers),
                   std::make_integer_sequence<int, kPartRegisters>{});
  }
};

}  // namespace byoc::hopper
