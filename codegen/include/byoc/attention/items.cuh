// An item is one tile of the queries of one head. This file says which keys each has to visit.
#pragma once

#include "byoc/attention/params.h"

namespace byoc::attention {

constexpr int kWarpRows = 16;
constexpr unsigned kWholeWarp = ~0u;
constexpr float kMinusInfinity = -__builtin_huge_valf();

// What limits a query's keys beyond a causal diagonal. The last two also have a band.
enum class Limits { kNone, kBand, kBounds, kPacked };

// `T` gives kTileM, kTileN, kCausal and kLimits. Positions count from the start of the tensors,
// also in packed sequences.
template <class T>
struct Item {
  static constexpr bool kBanded = T::kLimits != Limits::kNone;
  static constexpr bool kBounded = T::kLimits == Limits::kBounds;
  static constexpr bool kPacked = T::kLimits == Limits::kPacked;
  // Earlier kernels must then have ended before an item is located.
  static constexpr bool kReadsMemory = kBounded || kPacked;

  int batch, row, tiles;  // `row` is its first query, and `tiles` counts those of keys
  int first_key;
  int query_end, key_end, shift;  // of its sequence; `shift` moves the band
  int bounds[2][2];               // the first keys and the ends of this thread's two queries

  BYOC_DEVICE int queries(const Params& p) const { return kPacked ? query_end : p.queries; }
  BYOC_DEVICE int keys(const Params& p) const { return kPacked ? key_end : p.keys; }
  BYOC_DEVICE int key(int tile) const { return (kBanded ? first_key : 0) + tile * T::kTileN; }

  // A head's last queries come first: under a causal mask they are the most work. With bounds, a
  // whole warp calls this. Among packed sequences, some items have no tiles and no result.
  BYOC_DEVICE static Item at(const Params& p, int index) {
    Item item{p.items_per_head.split(index)};
    const int place = p.items_per_head.value - 1 - index;
    item.row = place * T::kTileM;
    if constexpr (!kBanded) {
      const int keys = T::kCausal ? min(p.keys, item.row + T::kTileM + p.diagonal) : p.keys;
      item.tiles = (keys + T::kTileN - 1) / T::kTileN;
    } else {
      if constexpr (kPacked) item.find_sequence(p, place);
      if (kPacked && item.row >= item.query_end) return item;
      int first = max(item.first_key, item.first_seen(p, item.row));
      int end = item.end_seen(p, min(item.row + T::kTileM, item.queries(p)) - 1);
      if constexpr (kBounded) item.narrow_to_bounds(p, first, end);
      // A step of 16 keys keeps the alignment of the masks.
      item.first_key = kPacked ? min(first, item.key_end) : min(first, p.keys - 1) & ~15;
      item.tiles = max((end - item.first_key + T::kTileN - 1) / T::kTileN, 1);
    }
    return item;
  }

  // For the scores of the warp whose first query is `query`, in the tile that starts at `key`.
  BYOC_DEVICE void hide_unseen_keys(float (&scores)[T::kTileN / 2], const Params& p, int query,
                                    int key) const {
    if constexpr (kBounded) {
      const auto end = [&](int half) { return bounds[1][half] - key; };
      const auto first = [&](int half) { return bounds[0][half] - key; };
      if (__any_sync(kWholeWarp, min(end(0), end(1)) < T::kTileN)) hide<true>(scores, end);
      if (__any_sync(kWholeWarp, max(first(0), first(1)) > 0)) hide<false>(scores, first);
    } else {
      const auto end = [&](int row) { return end_seen(p, row) - key; };
      const auto first = [&](int row) { return first_seen(p, row) - key; };
      const int lane = threadIdx.x % 32;
      auto by_half = [&](auto limit) {
        return [=](int half) { return limit(query + lane / 4 + half * 8); };
      };
      if (end(query) < T::kTileN) hide<true>(scores, by_half(end));
      if (kBanded && first(query + kWarpRows - 1) > 0) hide<false>(scores, by_half(first));
    }
  }

 private:
  BYOC_DEVICE int first_seen(const Params& p, int query) const {
    return query + (kPacked ? shift : 0) + p.lowest;
  }
  BYOC_DEVICE int end_seen(const Params& p, int query) const {
    if constexpr (!T::kCausal && !kBanded) return p.keys;
    return min(keys(p), query + (kPacked ? shift : 0) + p.diagonal + 1);
  }

  // Hides the columns from each row's limit on, or those before it.
  template <bool Later, class Limit>
  BYOC_DEVICE static void hide(float (&scores)[T::kTileN / 2], Limit limit) {
    const int lane = threadIdx.x % 32;
    const int limits[2] = {limit(0) - lane % 4 * 2, limit(1) - lane % 4 * 2};
#pragma unroll
    for (int i = 0; i < T::kTileN / 2; ++i) {
      if ((i / 4 * 8 + i % 2 >= limits[i / 2 % 2]) == Later) scores[i] = kMinusInfinity;
    }
  }

  // Finding a head's bounds is a loop that no load may pass, so it comes before all of them.
  BYOC_DEVICE void narrow_to_bounds(const Params& p, int& first, int& end) {
    const int* heads[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      heads[side] = static_cast<const int*>(p.bounds[side].data) + p.bounds[side].batch(batch);
    }
    // A query's first key for `side` 0, and the one behind its last for 1.
    auto bound = [&](int side, int query) {
      const int64_t at = min(query, p.queries - 1) * p.bounds[side].row_stride;
      return min(max(p.bounds[side].data ? heads[side][at] : side * p.keys, 0), p.keys);
    };
    const int lane = threadIdx.x % 32;
    int least = p.keys, most = 0;
#pragma unroll
    for (int line = 0; line < T::kTileM; line += 32) {
      const int query = row + min(line + lane, T::kTileM - 1);
      const int from = bound(0, query), to = bound(1, query);
      if (from < to) least = min(least, from), most = max(most, to);
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = row + threadIdx.x / 32 * kWarpRows + lane / 4 + half * 8;
      bounds[0][half] = max(bound(0, query), first_seen(p, query));
      bounds[1][half] = min(bound(1, query), end_seen(p, query));
    }
    first = max(first, __reduce_min_sync(kWholeWarp, least));
    end = min(end, __reduce_max_sync(kWholeWarp, most));
  }

  // What lies before the first start and behind the last counts as a sequence too, so that every
  // result is written. Sequence `n` has the places from `n + its start / kTileM` on.
  BYOC_DEVICE void find_sequence(const Params& p, int place) {
    auto start = [&](int side, int number) {
      const int total = side ? p.keys : p.queries;
      if (number == 0 || number > p.start_count) return number ? total : 0;
      const auto given = static_cast<const typename T::Start*>(p.starts[side])[number - 1];
      return given < 0 ? 0 : given > total ? total : int(given);
    };
    int number = 0;
    for (int last = p.start_count; number < last;) {
      const int middle = (number + last + 1) / 2;
      if (middle + start(0, middle) / T::kTileM <= place) {
        number = middle;
      } else {
        last = middle - 1;
      }
    }
    const int first_query = start(0, number);
    query_end = start(0, number + 1);
    first_key = start(1, number);
    key_end = max(first_key, start(1, number + 1));
    row = first_query + (place - number - first_query / T::kTileM) * T::kTileM;
    shift = first_key - first_query;
    if (p.bottom_right) shift += abs((key_end - first_key) - (query_end - first_query));
  }
};

}  // namespace byoc::attention
