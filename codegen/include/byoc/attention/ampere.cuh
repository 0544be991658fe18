// Attention for Ampere and later, on cp.async and mma.sync. It takes fp32 and every stride, so on
// Hopper it serves what TMA and WGMMA cannot.
//
// A block takes one item, and each warp 16 of its queries. A tile of V arrives while the scores are
// computed, and the next tile of K while V is multiplied.
#pragma once

#include "byoc/attention/panels.cuh"

namespace byoc::attention::ampere {

// `Config` gives what the softmax and the store ask for, and Element, Atom, kTf32, kDepth, kTileM,
// kAlignedQ, kAlignedK, kAlignedV and kSharedBytes.
template <class Config>
struct Kernel : Config {
  using Config::kTileM;
  using Config::kTileN;
  using Element = typename Config::Element;
  using Masks = typename Config::Masks;
  using Operands = typename Config::Operands;
  using Item = attention::Item<Config>;
  static constexpr int kWarps = kTileM / kWarpRows, kThreads = kWarps * 32;
  using Values = Panel<Element, kTileN, Config::kValueDepth, Config::kAlignedV, kThreads>;

  struct Shared {
    Panel<Element, kTileM, Config::kDepth, Config::kAlignedQ, kThreads> q;
    Panel<Element, kTileN, Config::kDepth, Config::kAlignedK, kThreads> k;
    Values v;
    uint8_t warps[kWarps][kStoreBytes<Config> + Masks::kBytes + Operands::kBytes];
  };
  static_assert(sizeof(Shared) <= Config::kSharedBytes);

  BYOC_DEVICE static void run(const Params& p) {
    extern __shared__ __align__(128) uint8_t smem[];
    Shared& shared = *reinterpret_cast<Shared*>(smem);
    if constexpr (Item::kReadsMemory) wait_for_earlier_kernels();
    const Item item = Item::at(p, blockIdx.x);
    if (Item::kPacked && item.tiles == 0) return;
    const int warp = threadIdx.x / 32, row = item.row + warp * kWarpRows;
    auto matrix = [&](const View& view) {
      return static_cast<const Element*>(view.data) + view.batch(item.batch);
    };
    const Element *q = matrix(p.q), *k = matrix(p.k), *v = matrix(p.v);
    Masks masks(p.masks, shared.warps[warp] + kStoreBytes<Config>);
    Operands operands(p.operands, shared.warps[warp] + kStoreBytes<Config> + Masks::kBytes);
    float values[Values::kColumns / 2] = {};
    auto fetch_keys = [&](int key) {
      shared.k.load(p.k, k, key, item.keys(p));
      masks.fetch(p, item, row, key);
      operands.fetch(p, item, row, key);
    };

    if constexpr (!Item::kReadsMemory) wait_for_earlier_kernels();
    shared.q.load(p.q, q, item.row, item.queries(p));
    fetch_keys(item.key(0));
    auto softmax = OnlineSoftmax<Config>::start(p, item.batch, row);
#pragma unroll 1
    for (int tile = 0; tile < item.tiles; ++tile) {
      const int key = item.key(tile);
      wait_for_copies();
      __syncthreads();
      shared.v.load(p.v, v, key, item.keys(p));
      float scores[kTileN / 2] = {};
      add_scores<Config>(scores, shared.q, warp * kWarpRows, shared.k);
      apply_steps<Config>(scores, operands, p, row, key);
      const Scores state = softmax.mask(scores, masks, survey(masks), p);
      if (state == Scores::kNegligible) {
#pragma unroll
        for (float& weight : scores) weight = 0.0f;
      } else {
        softmax.weigh(scores, state, p, item, row, key);
        softmax.rescale(values);
      }

      wait_for_copies();
      __syncthreads();
      if (tile + 1 < item.tiles) fetch_keys(key + kTileN);
      add_values<Config>(values, scores, shared.v);
    }
    store_rows<Config>(values, softmax.sums, p, item, row, shared.warps[warp]);
  }
};

}  // namespace byoc::attention::ampere

#define BYOC_AMPERE_ATTENTION(name, Config)                          \
  using Attention = byoc::attention::ampere::Kernel<Config>;         \
  extern "C" __global__ void __launch_bounds__(Attention::kThreads)  \
      name(const __grid_constant__ byoc::attention::Params params) { \
    Attention::run(params);                                          \
  }
