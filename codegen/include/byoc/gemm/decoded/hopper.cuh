// Weights that warp groups of their own decode into the Hopper kernel's stages.
//
// The groups take turns on the stages. Each also has TMA load its stage's rows.
#pragma once

#include "byoc/gemm/decoded/share.cuh"
#include "byoc/gemm/hopper.cuh"

namespace byoc::hopper {

// A gated pair's shares of a stage, or one weight's. Words that are few enough wait in registers
// for a whole turn, and the others are loaded as they are needed.
template <class T, class First, class Second>
class StageDecoder {
  using FirstShare = packed::Share<First, T::kTileN, 128, /*BesideWgmma=*/true>;
  using SecondShare = packed::Share<Second, T::kTileN, 128, /*BesideWgmma=*/true>;
  static constexpr int kWords = FirstShare::kWords + (T::kProducts - 1) * SecondShare::kWords;
  static constexpr bool kHolds = kWords <= T::kProducerRegisters - 48;

  const packed::Tensors& t_;
  const FirstShare first_;
  const SecondShare second_;
  typename First::Raw of_first_[FirstShare::kPasses];
  typename Second::Raw of_second_[SecondShare::kPasses];

  template <class Step>
  BYOC_DEVICE void each_share(Step step) {
    step(first_, of_first_, 0);
    if constexpr (T::kProducts == 2) step(second_, of_second_, 1);
  }

  template <class Word>
  BYOC_DEVICE static void put(uint8_t* stage, int offset, Word word) {
    if constexpr (T::kExact) {
      ExactColumns<T>::template put<true>(stage + offset, bit_cast<float4>(word));
    } else {
      // Half of a TF32 unit more, so that the tensor core rounds. A NaN must not carry over.
      if constexpr (sizeof(typename T::Element) == 4) {
        auto rounded = [](uint32_t x) { return isnan(__uint_as_float(x)) ? ~0u : x + 0x1000; };
        word = {rounded(word.x), rounded(word.y), rounded(word.z), rounded(word.w)};
      }
      *reinterpret_cast<Word*>(stage + T::kABytes + offset) = word;
    }
  }

 public:
  BYOC_DEVICE StageDecoder(const packed::Tensors& t, int line)
      : t_(t), first_(line, threadIdx.x % 128), second_(line, threadIdx.x % 128) {}

  BYOC_DEVICE void fetch(int k) {
    if constexpr (kHolds) {
      each_share([&](auto& share, auto& raw, int) {
#pragma unroll
        for (int pass = 0; pass < share.kPasses; ++pass) raw[pass] = share.fetch(t_, pass, k);
      });
    }
  }

  BYOC_DEVICE void decode(uint8_t* stage, int k, int next) {
    each_share([&](auto& share, auto& raw, int product) {
      auto store = [&](int at, auto word) { put(stage, product * T::kBBytes + at, word); };
      if constexpr (kHolds) {
#pragma unroll
        for (int pass = 0; pass < share.kPasses; ++pass) {
          const auto words = raw[pass];
          raw[pass] = share.fetch(t_, pass, next);
          share.decode(t_, pass, k, words, store);
        }
      } else {
#pragma unroll 2
        for (int pass = 0; pass < share.kPasses; ++pass) {
          share.decode(t_, pass, k, share.fetch(t_, pass, k), store);
        }
      }
    });
    cutlass::arch::fence_view_async_shared();
  }
};

template <class Rows, int Groups, class... Weights>
struct Decoded : Rows {
  static constexpr int kDecoders = Groups;

  packed::Tensors tensors;

  template <class T>
  BYOC_DEVICE static void produce(const Block<T>& block, typename Block<T>::Queue queue, int warp) {
    const typename T::Params& p = block.p;
    RingPosition ring{0, 1};
    bool first_tile = true;
    if (queue.done()) block.wait_for_barriers();
    while (!queue.done()) {
      const Work work = queue.take();
      const Tile tile = block.locate(work);
      if constexpr (T::kProducts == 2) {
        produce_tile<T, Weights...>(block, work, tile, ring, warp, queue.rank(), first_tile);
      } else {
        packed::with_weight<Weights...>(tile.group, [&](auto chosen) {
          using Weight = decltype(chosen);
          produce_tile<T, Weight, Weight>(block, work, tile, ring, warp, queue.rank(), first_tile);
        });
      }
      ring.skip(work.last - work.first, p.stages), first_tile = false;
    }
    let_next_kernel_start();
  }

 private:
  template <class T, class First, class Second>
  BYOC_DEVICE static void produce_tile(const Block<T>& block, const Work& work, const Tile& tile,
                                       RingPosition ring, int warp, int rank, bool first_tile) {
    const typename T::Params& p = block.p;
    const auto a = Rows::template left<T>(p, block.maps.at, block.maps.at + T::kFirstEdgeMap,
                                          tile.row, p.a.batch(tile.batch), p.multicast);
    StageDecoder<T, First, Second> decoder(p.source.tensors,
                                           p.b[tile.group].batch(tile.weights) + tile.column);
    const int turn = warp / 4;
    int k = work.first + turn;
    if (first_tile) {
      block.wait_for_barriers();
      wait_for_earlier_kernels(/*next_may_start=*/false);
    }
    decoder.fetch(k);
#pragma unroll 1
    for (ring.advance(p.stages, turn); k < work.last; k += Groups, ring.advance(p.stages, Groups)) {
      auto& full = block.barriers.full[ring.stage];
      uint8_t* stage = block.stages + ring.stage * T::kStageBytes;
      block.barriers.empty[ring.stage].wait(ring.phase);
      if (warp % 4 == 0 && cute::elect_one_sync()) {
        full.arrive_and_expect_tx(a.bytes());
        a.load(stage, reinterpret_cast<uint64_t*>(&full), k, !work.split, rank);
      }
      decoder.decode(stage, k, k + Groups);
      __syncwarp();
      if (threadIdx.x % 32 == 0) full.arrive();
    }
  }
};

}  // namespace byoc::hopper
