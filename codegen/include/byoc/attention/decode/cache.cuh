// Where a group's keys or values lie: in a row, or in pages.
#pragma once

#include "byoc/attention/decode/rows.cuh"
#include "byoc/common/checked.cuh"

namespace byoc::attention::decode {

// `Index` is the type of the page table, or void.
template <class Element, class Index>
class Cache {
  const View& view_;
  const Pages& pages_;
  const Element* first_;
  const Index* table_ = nullptr;

  BYOC_DEVICE int64_t entry(int column) const {
    return __ldcg(table_ + column * pages_.table.column_stride);
  }
  BYOC_DEVICE bool holds(int64_t page) const { return page >= 0 && page < pages_.count; }

 public:
  static constexpr bool kPaged = !std::is_void_v<Index>;

  BYOC_DEVICE Cache(const View& view, const Pages& pages, int head)
      : view_(view), pages_(pages), first_(Row{head, 0}.in<Element>(view)) {
    if constexpr (kPaged) table_ = Row{head, 0}.in<Index>(pages.table);
  }

  // A key's row, or null if the table names no page for it.
  BYOC_DEVICE const Element* at(int key) const {
    if constexpr (kPaged) {
      const int64_t page = entry(pages_.size.split(key));
      return holds(page) ? first_ + page * pages_.stride + key * view_.row_stride : nullptr;
    }
    return first_ + key * view_.row_stride;
  }

  // As a gather does, it also checks the indices of the keys that are hidden.
  BYOC_DEVICE void check(int keys, int thread, int threads) const {
    if constexpr (kPaged) {
      for (const int columns = pages_.size.split(keys); thread < columns; thread += threads) {
        byoc_checked(0, holds(entry(thread)), "attention: the index of a page is out of range");
      }
    }
  }
};

}  // namespace byoc::attention::decode
