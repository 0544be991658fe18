// Attention for few queries, whose time is that of reading K and V once.
//
// The queries of all heads that share K and V are the rows of one mma.sync. The warps of a cluster
// split the keys. Each streams its tiles through a ring of its own, and they meet at the end.
#pragma once

#include "byoc/attention/decode/merge.cuh"
#include "byoc/attention/decode/walk.cuh"
#include "byoc/attention/panels.cuh"

namespace byoc::attention::decode {

BYOC_DEVICE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Later>
BYOC_DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Later) : "memory");
}

// `T` gives what the walk, the products and the merge ask for, and kStages, Operands, Steps, Sink,
// kBlockBytes and kWarpBytes. An item has at most kRows rows.
template <class T>
struct Kernel {
  using Element = typename T::Element;
  using Part = typename Merge<T>::Part;
  using Queries = Panel<Element, kWarpRows, T::kDepth, true, 32>;
  using Values = Panel<Element, T::kTileN, T::kValueDepth, true, 32>;
  static constexpr int kStages = T::kStages, kHalves = T::kRows > 8 ? 2 : 1;

  struct Stage {
    Panel<Element, T::kTileN, T::kDepth, true, 32> k;
    Values v;
  };
  struct Shared {
    Queries q;
    Merge<T> merge;
  };
  static_assert(sizeof(Shared) <= T::kBlockBytes && sizeof(Stage) * kStages == T::kWarpBytes);
  static_assert(sizeof(Part) <= T::kWarpBytes);

  BYOC_DEVICE static void load_queries(Queries& q, const Params& p, Rows rows) {
    constexpr int kWidth = 16 / sizeof(Element), kPieces = Queries::kColumns / kWidth;
    for (int i = threadIdx.x; i < kWarpRows * kPieces; i += blockDim.x) {
      const int row = i / kPieces, column = i % kPieces * kWidth;
      const bool inside = row < rows.count && column < T::kDepth;
      copy_async(q.bytes + row * Queries::kPitch + column * sizeof(Element),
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

  BYOC_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) uint8_t smem[];
    Shared& shared = *reinterpret_cast<Shared*>(smem);
    auto memory_of = [&](int warp) { return smem + T::kBlockBytes + warp * T::kWarpBytes; };
    auto part_of = [&](int warp) -> Part& { return *reinterpret_cast<Part*>(memory_of(warp)); };
    int rank = blockIdx.x;
    const Rows rows = Rows::of(p, p.splits.split(rank));
    const int warp = threadIdx.x / 32, warps = blockDim.x / 32, number = rank * warps + warp;
    Stage* const ring = reinterpret_cast<Stage*>(memory_of(warp));
    const int all_warps = p.splits.value * warps;
    shared.merge.prepare(p);

    if (p.prefetched) {
      Walk<T> guess(p, rows, number, all_warps, /*skips=*/true);
      auto fetch = [&](const Element* k, const Element* v, int keys) {
        prefetch(k, p.k, keys, T::kDepth);
        prefetch(v, p.v, keys, T::kValueDepth);
        __syncwarp();
      };
#pragma unroll 1
      for (int i = 0; i < p.prefetched && guess.next(fetch).key >= 0;) ++i;
    }
    wait_for_earlier_kernels();
    load_queries(shared.q, p, rows);

    // A row whose keys are all lowered alike weighs them all, which takes a second round.
#pragma unroll 1
    for (int round = 0;; ++round) {
      Walk<T> walk(p, rows, number, all_warps, /*skips=*/round == 0);
      OnlineSoftmax<T> softmax{};
      if constexpr (!std::is_void_v<typename T::Sink>) {
#pragma unroll
        for (int half = 0; half < kHalves; ++half) {
          const auto* sink = rows.own(p, half).in<typename T::Sink>(p.sink);
          if (number == 0) softmax.start_with_sink(half, static_cast<float>(*sink), p);
        }
      }
      float values[Values::kColumns / 2] = {};
      Tile tiles[kStages] = {};
      // The first turns only fill the ring.
#pragma unroll 1
      for (int turn = -kStages, at = 0;; ++turn, at = at + 1 == kStages ? 0 : at + 1) {
        Stage& stage = ring[at];
        if (turn == 0) {
          walk.check_pages(rank * blockDim.x + threadIdx.x, all_warps * 32);
          wait_for_copy_groups<kStages>();  // Q's
          __syncthreads();
        }
        if (turn >= 0) {
          if (tiles[0].key < 0) break;
          wait_for_copy_groups<kStages - 1>();
          __syncwarp();
          float scores[T::kTileN / 2] = {};
          add_scores<T>(scores, shared.q, 0, stage.k);
          weigh(scores, softmax, p, rows, walk, tiles[0]);
          softmax.rescale(values);
          add_values<T>(values, scores, stage.v);
          __syncwarp();
        }
#pragma unroll
        for (int i = 1; i < kStages; ++i) tiles[i - 1] = tiles[i];
        tiles[kStages - 1] = walk.next([&](const Element* k, const Element* v, int keys) {
          stage.k.load(p.k, k, 0, keys);
          stage.v.load(p.v, v, 0, keys);
        });
        close_copy_group();
      }
      part_of(warp).set(values, softmax);
      shared.merge.run(p, rows, rank, round, part_of);
      if (!T::Masks::kAny || !p.finite_fills || round) return;
      if (!shared.merge.has_peak_below(p, rows, kHiding / 2)) return;
      shared.merge.prepare_again(p);
    }
  }
};

}  // namespace byoc::attention::decode

#define BYOC_DECODE_ATTENTION(name, Config)                                              \
  extern "C" __global__ void __launch_bounds__(byoc::attention::decode::kMostWarps * 32) \
      name(const __grid_constant__ byoc::attention::decode::Params params) {             \
    byoc::attention::decode::Kernel<Config>::run(params);                                \
  }
