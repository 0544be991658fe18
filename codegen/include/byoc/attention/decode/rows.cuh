// The rows of an item, and the tensors that meet their scores. Those are read where they lie: with
// so few rows, a tile's share of them is tiny.
#pragma once

#include <tuple>

#include "byoc/attention/decode/params.h"
#include "byoc/attention/softmax.cuh"

namespace byoc::attention::decode {

struct Row {
  int head, query;

  template <class Element>
  BYOC_DEVICE const Element* in(const View& view) const {
    return static_cast<const Element*>(view.data) + view.batch(head) + query * view.row_stride;
  }
};

struct Rows {
  int first_head, first, count;

  BYOC_DEVICE static Rows of(const Params& p, int item) {
    const int first_head = p.items_per_head.split(item) * p.group, first = item * kWarpRows;
    return {first_head, first, min(p.group * p.queries - first, kWarpRows)};
  }

  // Those behind the last repeat it.
  BYOC_DEVICE Row at(const Params& p, int row) const {
    row = first + min(row, count - 1);
    const int head = first_head + p.rows_per_head.split(row);
    return {head, row};
  }

  // This thread's two of a tile's registers.
  BYOC_DEVICE Row own(const Params& p, int half) const {
    return at(p, threadIdx.x % 32 / 4 + half * 8);
  }
};

// One row of a mask, or of an operand of the steps.
template <class Kind>
struct Line {
  using Element = typename Kind::Element;
  const Element* elements;

  BYOC_DEVICE Line(const OperandView& source, Row row) : elements(row.in<Element>(source.view)) {}

  BYOC_DEVICE Element at(const Params& p, int key) const {
    return elements[Kind::kByKey ? min(key, p.keys - 1) : 0];
  }

  // Visits the elements from `key` on; those behind the last key repeat earlier ones. They do not
  // stay in L1, where they would be stale if the kernel before is still writing them.
  template <int Count, class Visit>
  BYOC_DEVICE void for_each(const Params& p, int key, Visit visit) const {
    constexpr int kBytes = Kind::kByKey ? Kind::kAlignment : sizeof(Element);
    constexpr int kWidth = kBytes / sizeof(Element);
    using Small = std::conditional_t<kBytes == 1, uint8_t, uint16_t>;
    using Large = std::conditional_t<kBytes == 8, uint2, uint4>;
    using Bits =
        std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<(kBytes < 4), Small, Large>>;
    Bits chunks[Count / kWidth];
#pragma unroll
    for (int i = 0; i < Count / kWidth; ++i) {
      const int from = Kind::kByKey ? min(key + i * kWidth, p.keys - kWidth) : 0;
      chunks[i] = __ldcg(reinterpret_cast<const Bits*>(elements + from));
    }
    Element values[Count];
    memcpy(values, chunks, sizeof(values));
#pragma unroll
    for (int i = 0; i < Count; ++i) visit(i, values[i]);
  }
};

// Visits a thread's scores in one of its two rows, with their keys.
template <int Count, class Visit>
BYOC_DEVICE void for_scores(float (&scores)[Count], int half, int key, Visit visit) {
#pragma unroll
  for (int i = 0; i < Count; ++i) {
    if (i / 2 % 2 == half) visit(scores[i], key + i / 4 * 8 + int(threadIdx.x % 4) * 2 + i % 2);
  }
}

template <class... Kinds>
struct Masks {
  static constexpr bool kAny = sizeof...(Kinds) > 0;

  // Masks a row of zeros. Returns whether the masks leave the scores there as they are.
  template <int Keys>
  BYOC_DEVICE static bool probe(float (&zeros)[Keys], const Params& p, Row row, int key) {
    bool open = true;
    each(p, row, [&](auto kind, auto line, float fill) {
      line.template for_each<Keys>(p, key, [&](int i, auto element) {
        zeros[i] = masked_by<decltype(kind)>(element, fill, zeros[i]);
        open &= is_open<decltype(kind)>(element);
      });
    });
    return open;
  }

  template <int Count>
  BYOC_DEVICE static void apply(float (&scores)[Count], int half, const Params& p, Row row,
                                int first) {
    each(p, row, [&](auto kind, auto line, float fill) {
      for_scores(scores, half, first, [&](float& score, int key) {
        score = masked_by<decltype(kind)>(line.at(p, key), fill, score);
      });
    });
  }

 private:
  template <class Visit>
  BYOC_DEVICE static void each(const Params& p, Row row, Visit visit) {
    [[maybe_unused]] const OperandView* mask = p.masks;
    [[maybe_unused]] auto unless_exempt = [&](auto kind) {
      using Kind = decltype(kind);
      if (Kind::kExempts && __ldcg(row.in<uint8_t>(p.exempt))) return;
      visit(kind, Line<Kind>(*mask, row), mask->fill);
    };
    ((unless_exempt(Kinds{}), ++mask), ...);
  }
};

template <class... Kinds>
struct Operands {
  // Gathers a line of each kind, then runs the steps.
  template <class Steps, int Count, class... Lines>
  BYOC_DEVICE static void apply(float (&scores)[Count], int half, const Params& p, Row row,
                                int first, Lines... lines) {
    if constexpr (sizeof...(Lines) < sizeof...(Kinds)) {
      using Kind = std::tuple_element_t<sizeof...(Lines), std::tuple<Kinds...>>;
      apply<Steps>(scores, half, p, row, first, lines...,
                   Line<Kind>(p.operands[sizeof...(Lines)], row));
    } else {
      for_scores(scores, half, first, [&](float& score, int key) {
        const float product = score * p.early_scale;
        score = Steps::apply(&product, row.query, key, lines.at(p, key)...);
      });
    }
  }
};

}  // namespace byoc::attention::decode
