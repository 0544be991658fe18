// A warp's stages of K and V. Whole tiles come by TMA where there is one, and others by cp.async,
// which fills up with zeros.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "byoc/attention/decode/params.h"
#include "byoc/attention/panels.cuh"

namespace byoc::attention::decode {

BYOC_DEVICE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Later>
BYOC_DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Later) : "memory");
}

// Orders this thread's stores ahead of what TMA does behind the next barrier.
BYOC_DEVICE void show_stores_to_tma() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.global; fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// `T` gives Element, kTileN, kDepth, kValueDepth and kStages.
template <class T>
class Ring {
  using Element = typename T::Element;
  using Barrier = cutlass::arch::ClusterTransactionBarrier;

 public:
  using Values = Panel<Element, T::kTileN, T::kValueDepth, true, 32, /*Swizzled=*/true>;
  struct Stage {
    Panel<Element, T::kTileN, T::kDepth, true, 32, /*Swizzled=*/true> k;
    Values v;
  };
  using Barriers = uint64_t[T::kStages];

  BYOC_DEVICE Ring(uint8_t* memory, Barriers& barriers, const Params& p, const TensorMaps<2>& maps)
      : p_(p), maps_(maps), stages_(reinterpret_cast<Stage*>(memory)), barriers_(barriers) {
#if __CUDA_ARCH__ >= 900
    if (p.tma && threadIdx.x % 32 == 0) {
      for (uint64_t& barrier : barriers) Barrier::init(&barrier, 1);
      cutlass::arch::fence_view_async_shared();
      if (threadIdx.x == 0) {
        for (auto& map : maps.at) {
          cute::prefetch_tma_descriptor(reinterpret_cast<const cute::TmaDescriptor*>(&map));
        }
      }
    }
    __syncwarp();
#endif
  }

  // The caller closes a group of copies for each turn, whether it fills a stage or not.
  BYOC_DEVICE void fill(int at, const Element* k, const Element* v, int keys) {
    Stage& stage = stages_[at];
#if __CUDA_ARCH__ >= 900
    if (p_.tma && keys == T::kTileN) {
      by_tma_ |= 1 << at;
      if (cute::elect_one_sync()) {
        Barrier::arrive_and_expect_tx(&barriers_[at], sizeof(Stage));
        copy(stage.k, maps_.at[0], k - static_cast<const Element*>(p_.k.data), at);
        copy(stage.v, maps_.at[1], v - static_cast<const Element*>(p_.v.data), at);
      }
      __syncwarp();
      return;
    }
    constexpr bool kRare = true;
#else
    constexpr bool kRare = false;
#endif
    stage.k.template load<kRare>(p_.k, k, 0, keys);
    stage.v.template load<kRare>(p_.v, v, 0, keys);
  }

  BYOC_DEVICE const Stage& arrived(int at) {
#if __CUDA_ARCH__ >= 900
    if (by_tma_ >> at & 1) {
      Barrier::wait(&barriers_[at], phases_ >> at & 1);
      by_tma_ ^= 1 << at, phases_ ^= 1 << at;
    }
#endif
    wait_for_copy_groups<T::kStages - 1>();
    __syncwarp();
    return stages_[at];
  }

 private:
  template <class Tile, class Map>
  BYOC_DEVICE void copy(Tile& tile, const Map& map, int64_t start, int at) {
    // A step reads its cache once.
    constexpr auto hint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_FIRST);
#pragma unroll
    for (int byte = 0; byte < Tile::kPitch; byte += 128) {
      cute::SM90_TMA_LOAD_3D::copy(&map, &barriers_[at], hint, tile.bytes + byte * T::kTileN,
                                   byte / Tile::kSize, 0, start * sizeof(Element) / kTmaStep);
    }
  }

  const Params& p_;
  const TensorMaps<2>& maps_;
  Stage* const stages_;
  Barriers& barriers_;
  unsigned by_tma_ = 0, phases_ = 0;  // a bit for each stage
};

}  // namespace byoc::attention::decode
