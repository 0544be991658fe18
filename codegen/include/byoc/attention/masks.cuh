// The masks of real models are nearly everywhere constant over a warp's tile. One pass over the
// bytes shows that, and then no score needs a look at the mask.
#pragma once

#include "byoc/attention/operands.cuh"

namespace byoc::attention {

// The sum with a mask value this large is rounded as the graph rounds it, since that rounding
// decides what a fully masked row gives. The same number stands in spec.py.
constexpr float kLargeMask = 256.0f;

// `Kind` also gives Sum (the type in which the graph adds), kExempts and, for booleans,
// kDropsOn and kReplaces.
template <class Kind>
BYOC_DEVICE float masked_by(typename Kind::Element element, float fill, float score) {
  if constexpr (std::is_same_v<typename Kind::Element, bool>) {
    const float dropped = Kind::kReplaces ? fill : round_to<typename Kind::Sum>(score + fill);
    return element == Kind::kDropsOn ? dropped : score;
  } else {
    const float value = static_cast<float>(element), sum = score + value;
    return fabsf(value) >= kLargeMask ? round_to<typename Kind::Sum>(sum) : sum;
  }
}

template <class Kind>
BYOC_DEVICE bool is_open(typename Kind::Element element) {
  if constexpr (std::is_same_v<typename Kind::Element, bool>) {
    return element != Kind::kDropsOn;
  } else {
    return static_cast<float>(element) == 0.0f;
  }
}

template <class Kind, int Keys>
class MaskTile : public OperandTile<Kind, Keys> {
  using Tile = OperandTile<Kind, Keys>;
  using Element = typename Kind::Element;
  using Tile::for_chunks, Tile::kPitch, Tile::kSize, Tile::smem_, Tile::source_;

  Element first_;
  bool exempt_[2] = {};  // this thread's two rows
  bool idle_ = false;    // all of the warp's rows are exempt, so nothing is copied

 public:
  BYOC_DEVICE MaskTile(const OperandView& mask, uint8_t* smem) : Tile(mask, smem) {}

  template <class T>
  BYOC_DEVICE void fetch(const Params& p, const Item<T>& item, int row, int key) {
    if (Kind::kExempts && key == item.key(0)) {
      const bool* exempt = static_cast<const bool*>(p.exempt.data) + p.exempt.batch(item.batch);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int query = min(row + int(threadIdx.x % 32 / 4) + half * 8, p.queries - 1);
        exempt_[half] = exempt[query * p.exempt.row_stride];
      }
      idle_ = __all_sync(kWholeWarp, exempt_[0] & exempt_[1]);
    }
    if (!idle_) Tile::fetch(p, item, row, key);
  }

  // Whether this lane's share of the tile does to each score what the first element does.
  BYOC_DEVICE bool survey() {
    if (idle_) return true;
    using Bits =
        std::conditional_t<kSize == 1, uint8_t, std::conditional_t<kSize == 2, uint16_t, uint32_t>>;
    const Bits first = *reinterpret_cast<const Bits*>(smem_);
    first_ = *reinterpret_cast<const Element*>(smem_);
    const uint32_t same = first * (kSize == 1 ? 0x01010101u : kSize == 2 ? 0x00010001u : 1u);
    uint32_t differences = 0;
    for_chunks([&](int line, int byte) {
      const uint4 words = *reinterpret_cast<const uint4*>(smem_ + line * kPitch + byte);
      differences |= (words.x ^ same) | (words.y ^ same) | (words.z ^ same) | (words.w ^ same);
    });
    return differences == 0 && (!(exempt_[0] | exempt_[1]) || is_open<Kind>(first_));
  }

  // These two are for a tile that is constant.
  BYOC_DEVICE bool changes_nothing() const { return idle_ || is_open<Kind>(first_); }
  BYOC_DEVICE float masked(float score) const {
    return idle_ ? score : masked_by<Kind>(first_, source_.fill, score);
  }

  BYOC_DEVICE void apply(float (&scores)[Keys / 2]) const {
    if (idle_) return;
    const float fill = source_.fill;
#pragma unroll
    for (int i = 0; i < Keys / 2; i += 2) {
      const Pair<Element> pair = Tile::pair(i);
      if (exempt_[i / 2 % 2]) continue;
      scores[i] = masked_by<Kind>(pair.at[0], fill, scores[i]);
      scores[i + 1] = masked_by<Kind>(pair.at[1], fill, scores[i + 1]);
    }
  }
};

// The masks of a kernel, in the order in which the graph applies them.
template <int Keys, class... Kinds>
struct Masks {
  static constexpr int kBytes = 0;

  BYOC_DEVICE Masks(const OperandView*, uint8_t*) {}
  template <class T>
  BYOC_DEVICE void fetch(const Params&, const Item<T>&, int, int) {}
  BYOC_DEVICE bool survey() { return true; }
  BYOC_DEVICE bool changes_nothing() const { return true; }
  BYOC_DEVICE float masked(float score) const { return score; }
  BYOC_DEVICE void apply(float (&)[Keys / 2]) const {}
};

template <int Keys, class First, class... Rest>
struct Masks<Keys, First, Rest...> {
  MaskTile<First, Keys> first;
  Masks<Keys, Rest...> rest;
  static constexpr int kBytes = decltype(first)::kBytes + decltype(rest)::kBytes;

  BYOC_DEVICE Masks(const OperandView* views, uint8_t* smem)
      : first(views[0], smem), rest(views + 1, smem + decltype(first)::kBytes) {}
  template <class T>
  BYOC_DEVICE void fetch(const Params& p, const Item<T>& item, int row, int key) {
    first.fetch(p, item, row, key);
    rest.fetch(p, item, row, key);
  }
  BYOC_DEVICE bool survey() { return first.survey() & rest.survey(); }
  BYOC_DEVICE bool changes_nothing() const {
    return first.changes_nothing() && rest.changes_nothing();
  }
  BYOC_DEVICE float masked(float score) const { return rest.masked(first.masked(score)); }
  BYOC_DEVICE void apply(float (&scores)[Keys / 2]) const {
    first.apply(scores);
    rest.apply(scores);
  }
};

}  // namespace byoc::attention
