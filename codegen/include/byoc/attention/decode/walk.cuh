// Which tiles of keys a warp visits.
//
// An item's warps take the tiles in turns, so they share the work evenly wherever the seen keys
// lie. Each lane looks at the masks and the page of one of the warp's next 32 tiles.
#pragma once

#include "byoc/attention/decode/rows.cuh"
#include "byoc/common/checked.cuh"

namespace byoc::attention::decode {

// As a power of two: a mask this low hides a key, unless the row's peak is below half of it.
// HIDING_FILL in bands.py is the same as a power of e.
constexpr float kHiding = -60000.0f * kLog2E;

// A guess runs beside the kernel before, so it may read anything. A thorough walk skips no tile for
// its masks.
enum class Pass { kGuess, kUsual, kThorough };

struct Tile {
  int key = -1;  // if there is no more
  bool open;     // the masks change none of its scores
  int page;
};

// `T` gives kTileN, kLimits, Masks and Page, which is void or the type of the table.
template <class T>
class Walk {
  static constexpr int kTileN = T::kTileN;

  const Params& p_;
  const Rows rows_;
  const Pass pass_;
  const int step_;
  int first_[2], end_[2];  // of this thread's two rows
  int last_end_;
  int key_;  // of lane 0's tile
  unsigned left_ = 0, open_ = 0;
  int page_ = 0;

  BYOC_DEVICE int bound(int side, Row row) const {
    if (T::kLimits != Limits::kBounds || !p_.bounds[side].data) return side * p_.keys;
    return min(max(__ldcg(row.in<int>(p_.bounds[side])), 0), p_.keys);
  }

  BYOC_DEVICE void survey() {
    const int key = key_ + threadIdx.x % 32 * step_;
    bool seen = key < last_end_, open = pass_ != Pass::kThorough || !T::Masks::kAny;
    int64_t page = 0;
    if constexpr (kPaged) {
      const auto* table = Row{rows_.first_head, 0}.in<typename T::Page>(p_.pages.table);
      int within = key;
      if (seen) page = __ldcg(table + p_.pages.size.split(within) * p_.pages.table.column_stride);
    }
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
    if constexpr (kPaged) {
      if (T::kWraps && page < 0) page += p_.pages.count;
      const bool valid = page >= 0 && page < p_.pages.count;
      if (pass_ == Pass::kGuess) seen &= valid;
      page_ = byoc_checked(page, valid || !seen, "a page's index is out of range");
    }
    left_ = __ballot_sync(kWholeWarp, seen);
    open_ = __ballot_sync(kWholeWarp, open);
  }

 public:
  static constexpr bool kPaged = !std::is_void_v<typename T::Page>;

  // For warp `number` of the item's `count`.
  BYOC_DEVICE Walk(const Params& p, Rows rows, int number, int count, Pass pass)
      : p_(p), rows_(rows), pass_(pass), step_(count * kTileN) {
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

  BYOC_DEVICE Tile next() {
    while (!left_) {
      key_ += 32 * step_;
      if (key_ >= last_end_) return {};
      survey();
    }
    const int lane = __ffs(left_) - 1;
    left_ &= left_ - 1;
    const int page = kPaged ? __shfl_sync(kWholeWarp, page_, lane) : 0;
    return {key_ + lane * step_, bool(open_ >> lane & 1), page};
  }

  // No row sees the tile's later keys.
  BYOC_DEVICE int keys_in(Tile tile) const { return min(last_end_ - tile.key, kTileN); }

  // From a head's first element to the tile's, in K or V.
  BYOC_DEVICE int64_t offset(Tile tile, const View& view, int64_t page_stride) const {
    if constexpr (kPaged) p_.pages.size.split(tile.key);
    return tile.key * view.row_stride + (kPaged ? tile.page * page_stride : 0);
  }

  BYOC_DEVICE void hide_unseen_keys(float (&scores)[kTileN / 2], int half, Tile tile) const {
    for_scores(scores, half, tile.key, [&](float& score, int key) {
      if (key < first_[half] || key >= end_[half]) score = kMinusInfinity;
    });
  }
};

}  // namespace byoc::attention::decode
