// Which tiles of keys a warp visits.
//
// An item's warps take the tiles in turns, so they share the work evenly wherever the seen keys
// lie. Each lane looks at the masks and the page of one of the warp's next 32 tiles.
#pragma once

#include "byoc/attention/decode/cache.cuh"

namespace byoc::attention::decode {

// As a power of two: a mask this low hides a key, unless the row's peak is below half of it.
// HIDING_FILL in bands.py is the same as a power of e.
constexpr float kHiding = -60000.0f * kLog2E;

struct Tile {
  int key = -1;  // if there is no more
  bool open;     // the masks change none of its scores
};

// `T` gives kTileN, kLimits, Element, Masks, KeyPage and ValuePage. Whatever it reads, it stays
// within the tensors, so it may also run as a guess, while the kernel before still writes them.
template <class T>
class Walk {
  using Element = typename T::Element;
  using Keys = Cache<Element, typename T::KeyPage>;
  using Values = Cache<Element, typename T::ValuePage>;
  static constexpr int kTileN = T::kTileN;

  const Params& p_;
  const Rows rows_;
  const Keys keys_;
  const Values values_;
  const bool skips_;
  const int step_;
  int first_[2], end_[2];  // of this thread's two rows
  int last_end_;
  int key_;  // of lane 0's tile
  unsigned left_ = 0, open_ = 0;
  const Element *paged_keys_ = nullptr, *paged_values_ = nullptr;  // of this lane's tile

  BYOC_DEVICE int bound(int side, Row row) const {
    if (T::kLimits != Limits::kBounds || !p_.bounds[side].data) return side * p_.keys;
    return min(max(__ldcg(row.in<int>(p_.bounds[side])), 0), p_.keys);
  }

  BYOC_DEVICE void survey() {
    const int key = key_ + threadIdx.x % 32 * step_;
    bool seen = key < last_end_, open = skips_;
    if (Keys::kPaged && seen) paged_keys_ = keys_.at(key), paged_values_ = values_.at(key);
    if (T::Masks::kAny && seen && open) {
      seen = false;
#pragma unroll 1
      for (int row = 0; row < min(p_.mask_rows, rows_.count); ++row) {
        float masked[kTileN] = {};
        open &= T::Masks::probe(masked, p_, rows_.at(p_, row), key);
#pragma unroll
        for (float value : masked) seen |= !(value * p_.exponent <= kHiding);
      }
    }
    if constexpr (Keys::kPaged) seen &= paged_keys_ && paged_values_;
    left_ = __ballot_sync(kWholeWarp, seen);
    open_ = __ballot_sync(kWholeWarp, open);
  }

 public:
  // For warp `number` of the item's `count`. It `skips` the tiles that the masks hide.
  BYOC_DEVICE Walk(const Params& p, Rows rows, int number, int count, bool skips)
      : p_(p),
        rows_(rows),
        keys_(p.k, p.pages[0], rows.first_head),
        values_(p.v, p.pages[1], rows.first_head),
        skips_(skips),
        step_(count * kTileN) {
    int least = p.keys, most = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Row row = rows.own(p, half);
      first_[half] = max(bound(0, row), row.query + p.lowest);
      end_[half] = min(bound(1, row), row.query + p.diagonal + 1);
      if (first_[half] < end_[half]) least = min(least, first_[half]), most = max(most, end_[half]);
    }
    last_end_ = __reduce_max_sync(kWholeWarp, most);
    key_ = (__reduce_min_sync(kWholeWarp, least) / kTileN + number) * kTileN - 32 * step_;
  }

  // Whether there is a further tile.
  BYOC_DEVICE bool seek() {
    while (!left_) {
      key_ += 32 * step_;
      if (key_ >= last_end_) return false;
      survey();
    }
    return true;
  }

  // `fetch` gets that tile's start in K and in V, and how many keys it has.
  template <class Fetch>
  BYOC_DEVICE Tile take(Fetch fetch) {
    const int lane = __ffs(left_) - 1, key = key_ + lane * step_;
    left_ &= left_ - 1;
    auto start = [&](const auto& cache, const Element* paged) {
      if constexpr (!Keys::kPaged) return cache.at(key);
      return reinterpret_cast<const Element*>(
          __shfl_sync(kWholeWarp, reinterpret_cast<uintptr_t>(paged), lane));
    };
    fetch(start(keys_, paged_keys_), start(values_, paged_values_), min(last_end_ - key, kTileN));
    return {key, bool(open_ >> lane & 1)};
  }

  BYOC_DEVICE void check_pages(int thread, int threads) const {
    keys_.check(p_.keys, thread, threads);
    values_.check(p_.keys, thread, threads);
  }

  BYOC_DEVICE void hide_unseen_keys(float (&scores)[kTileN / 2], int half, Tile tile) const {
    for_scores(scores, half, tile.key, [&](float& score, int key) {
      if (key < first_[half] || key >= end_[half]) score = kMinusInfinity;
    });
  }
};

}  // namespace byoc::attention::decode
