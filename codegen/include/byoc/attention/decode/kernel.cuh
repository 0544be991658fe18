// Attention for few queries, whose time is that of reading K and V once.
//
// The queries of all heads that share K and V are the rows of one mma.sync. The warps of an item
// split the keys. Each streams its tiles through a ring of its own, and they meet at the end.
#pragma once

#include "byoc/attention/decode/merge.cuh"
#include "byoc/attention/decode/ring.cuh"
#include "byoc/attention/decode/walk.cuh"

namespace byoc::attention::decode {

// `T` gives what the walk, the ring, the products and the merge ask for, and Operands, Steps, Sink,
// Prologue, kBlockBytes, kWarpBytes and kPartBytes. An item has at most kRows rows.
template <class T>
struct Kernel {
  using Element = typename T::Element;
  using Part = typename Merge<T>::Part;
  using Queries = Panel<Element, kWarpRows, T::kDepth, true, 32>;
  static constexpr int kStages = T::kStages, kHalves = T::kRows > 8 ? 2 : 1;
  static constexpr bool kHasPrologue = !std::is_void_v<typename T::Prologue>;

  struct Shared {
    Queries q;
    Merge<T> merge;
    typename Ring<T>::Barriers barriers[kMostWarps];
  };
  static_assert(sizeof(Shared) <= T::kBlockBytes && T::kBlockBytes % 1024 == 0);
  static_assert(sizeof(typename Ring<T>::Stage) * kStages == T::kWarpBytes);
  static_assert(sizeof(Part) == T::kPartBytes && sizeof(Part) <= T::kWarpBytes);

  BYOC_DEVICE static void load_queries(Queries& q, const Params& p, Rows rows) {
    constexpr int kWidth = 16 / sizeof(Element), kPieces = Queries::kColumns / kWidth;
    for (int i = threadIdx.x; i < kWarpRows * kPieces; i += blockDim.x) {
      const int row = i / kPieces, column = i % kPieces * kWidth;
      const bool inside = row < rows.count && column < T::kDepth;
      copy_async(q.bytes + q.place(row, column * sizeof(Element)),
                 rows.at(p, row).in<Element>(p.q) + (inside ? column : 0), inside ? 16 : 0);
    }
    close_copy_group();
  }

  // L2 is coherent, so this is right whatever the kernel before still writes.
  BYOC_DEVICE static void prefetch(const Element* tile, const View& view, int keys, int depth) {
#if __CUDA_ARCH__ >= 900
    const int lane = threadIdx.x % 32, together = view.row_stride == depth ? keys : 1;
    if (lane * together >= keys) return;
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(tile + lane * view.row_stride),
                 "r"(together * depth * int(sizeof(Element))));
#endif
  }

  BYOC_DEVICE static void weigh(float (&scores)[T::kTileN / 2], OnlineSoftmax<T>& softmax,
                                const Params& p, Rows rows, const Walk<T>& walk, Tile tile) {
    const bool masked = T::Masks::kAny && !tile.open;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      if constexpr (!std::is_void_v<typename T::Steps>) {
        T::Operands::template apply<typename T::Steps>(scores, half, p, rows.own(p, half),
                                                       tile.key);
      }
      if (masked) {
        for_scores(scores, half, 0, [&](float& score, int) { score *= p.scale; });
        T::Masks::apply(scores, half, p, rows.own(p, half), tile.key);
      }
      walk.hide_unseen_keys(scores, half, tile);
    }
    softmax.weigh(scores, masked ? Scores::kScaled : Scores::kUnscaled, p);
  }

  BYOC_DEVICE static void gather(Part& part, const Part& saved) {
    for (int i = threadIdx.x % 32 * 16; i < sizeof(Part); i += 32 * 16) {
      copy_async(reinterpret_cast<uint8_t*>(&part) + i, reinterpret_cast<const char*>(&saved) + i,
                 16);
    }
    wait_for_copies();
  }

  BYOC_DEVICE static void run(const Params& p, const TensorMaps<2>& maps) {
    extern __shared__ __align__(1024) uint8_t smem[];
    Shared& shared = *reinterpret_cast<Shared*>(smem);
    auto memory_of = [&](int warp) { return smem + T::kBlockBytes + warp * T::kWarpBytes; };
    auto part_of = [&](int warp) -> Part& { return *reinterpret_cast<Part*>(memory_of(warp)); };
    int rank = blockIdx.x;
    const int cluster = p.splits.split(rank);
    int part = cluster;
    const int item = p.parts.split(part);
    const Rows rows = Rows::of(p, item);
    const int warp = threadIdx.x / 32, warps = blockDim.x / 32;
    const int number = (part * p.splits.value + rank) * warps + warp;
    const int all_warps = p.parts.value * p.splits.value * warps;
    Part* const saved = static_cast<Part*>(p.saved);
    Ring<T> ring(memory_of(warp), shared.barriers[warp], p, maps);
    shared.merge.prepare(p);

    if (p.prefetched) {
      Walk<T> guess(p, rows, number, all_warps, /*skips=*/true);
#pragma unroll 1
      for (int i = 0; i < p.prefetched && guess.seek(); ++i) {
        guess.take([&](const Element* k, const Element* v, int keys) {
          prefetch(k, p.k, keys, T::kDepth);
          prefetch(v, p.v, keys, T::kValueDepth);
          __syncwarp();
        });
      }
    }
    wait_for_earlier_kernels();
    // Each block of a group stores the same values, so none has to wait for another.
    if constexpr (kHasPrologue) {
      int rest = item;
      if (!p.gathered) T::Prologue::run(p.prologue, p.items_per_head.split(rest));
      __syncwarp();
    }

    // A row whose keys are all lowered alike weighs them all, which takes a second round.
#pragma unroll 1
    for (int round = 0;; ++round) {
      const bool gathers = p.gathered && round == 0;
      Walk<T> walk(p, rows, number, all_warps, /*skips=*/round == 0);
      OnlineSoftmax<T> softmax{};
      if constexpr (!std::is_void_v<typename T::Sink>) {
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          const auto* sink = rows.own(p, half).in<typename T::Sink>(p.sink);
          if (number == 0) softmax.start_with_sink(half, static_cast<float>(*sink), p);
        }
      }
      float values[Ring<T>::Values::kColumns / 2] = {};
      Tile tiles[kStages] = {};
      // The first turns only fill the ring.
#pragma unroll 1
      for (int turn = -kStages, at = 0; !gathers; ++turn, at = at + 1 == kStages ? 0 : at + 1) {
        if (turn == 0) {
          walk.check_pages(number * 32 + threadIdx.x % 32, all_warps * 32);
          wait_for_copy_groups<kStages>();  // Q's
          __syncthreads();
        }
        if (turn >= 0) {
          if (tiles[0].key < 0) break;
          const auto& stage = ring.arrived(at);
          float scores[T::kTileN / 2] = {};
          add_scores<T>(scores, shared.q, 0, stage.k);
          weigh(scores, softmax, p, rows, walk, tiles[0]);
          softmax.rescale(values);
          add_values<T>(values, scores, stage.v);
          __syncwarp();
        }
        const bool goes_on = walk.seek();
        // Only now, so that the masks are read while the prologue's stores are on their way.
        if (turn == -kStages) {
          if (kHasPrologue || round) show_stores_to_tma(), __syncthreads();
          load_queries(shared.q, p, rows);
        }
#pragma unroll
        for (int i = 1; i < kStages; ++i) tiles[i - 1] = tiles[i];
        auto fill = [&](const Element* k, const Element* v, int keys) {
          ring.fill(at, k, v, keys);
        };
        tiles[kStages - 1] = goes_on ? walk.take(fill) : Tile{};
        close_copy_group();
      }
      if (gathers && number < p.gathered) {
        gather(part_of(warp), saved[item * p.gathered + number]);
      } else {
        part_of(warp).set(values, softmax);
      }
      const bool is_last = p.parts.value == 1;
      shared.merge.run(p, rows, rank, round, part_of, is_last ? nullptr : saved + cluster);
      if (!T::Masks::kAny || !p.finite_fills || round || !is_last) return;
      if (!shared.merge.has_peak_below(p, rows, kHiding / 2)) return;
      shared.merge.prepare_again(p);
    }
  }
};

}  // namespace byoc::attention::decode

#define BYOC_DECODE_ATTENTION(name, Config)                                              \
  extern "C" __global__ void __launch_bounds__(byoc::attention::decode::kMostWarps * 32) \
      name(const __grid_constant__ byoc::attention::decode::Params params,               \
           const __grid_constant__ byoc::TensorMaps<2> maps) {                           \
    byoc::attention::decode::Kernel<Config>::run(params, maps);                          \
  }
