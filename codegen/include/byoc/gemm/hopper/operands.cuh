// A warp's share of the epilogue's operands, read into spare registers while the MMAs still run.
#pragma once

#include "byoc/gemm/hopper/tile.cuh"

namespace byoc::hopper {

// Holds as many spans as fit, each 32 columns of this thread's two rows.
template <class T, bool Swapped = T::kSwapped>
class OperandWindow {
  using Reader = RowReader<typename T::Epilogue>;

 public:
  struct Span {
    typename Reader::Values at[2][4];
  };

  // `tile` need not be known before `open`.
  BYOC_DEVICE OperandWindow(const typename T::Params& p, const Operand* operands, const Tile& tile,
                            int first_row)
      : p_(p), operands_(operands), tile_(tile), first_row_(first_row) {}

  BYOC_DEVICE void open() {
    if constexpr (kEarly < kSpans) {
      const int lane = threadIdx.x % 32;
#pragma unroll
      for (int block = 0; block < T::kBlocks; ++block) {
        Reader(p_, operands_, tile_, tile_.row + first_row_ + block * 64 + lane % 16, tile_.column)
            .prefetch(lane / 16, 2, T::kTileN);
      }
    }
#pragma unroll
    for (int span = 0; span < kEarly; ++span) read(span);
  }

  // Spans must be taken in order.
  BYOC_DEVICE Span take(int block, int within) {
    const int span = block * kSpansPerBlock + within;
#pragma unroll
    for (int next = kEarly; next < kSpans; ++next) {
      if (taken_before(next) == span) read(next);
    }
    Span taken = spans_[span];
    Reader::deal(taken.at[0]), Reader::deal(taken.at[1]);
    return taken;
  }

 private:
  static constexpr int kSpansPerBlock = (T::kTileN + 31) / 32;
  static constexpr int kSpans = T::kBlocks * kSpansPerBlock;
  static constexpr int kOtherRegisters = 30 + 4 * Reader::kCount;
  static constexpr int kSpare = T::kConsumerRegisters - kOtherRegisters - T::kRegisters;
  static constexpr int kSpanRegisters = Reader::kCount ? Reader::kSpanRegisters : 1;
  // What the main loop holds beside the accumulators.
  static constexpr int kPartial = T::kExact                     ? 2 * T::kRegisters + 32
                                  : kIsFp8<typename T::Element> ? T::kProducts * T::kWidth / 2
                                                                : 0;
  static constexpr int kFitting = (kSpare - kPartial) / kSpanRegisters;
  static constexpr int kEarly = kFitting < 0 ? 0 : kFitting < kSpans ? kFitting : kSpans;

  // How many spans must be done before this one fits. Each frees its accumulators too.
  BYOC_DEVICE static constexpr int taken_before(int span) {
    constexpr int freed = kSpanRegisters + 16 * T::kProducts;
    const int lacking = (span + 1) * kSpanRegisters - kSpare;
    const int count = lacking > 0 ? (lacking + freed - 1) / freed : 0;
    return count < span ? count : span;
  }

  BYOC_DEVICE void read(int span) {
    const int lane = threadIdx.x % 32;
    const int row = tile_.row + first_row_ + span / kSpansPerBlock * 64 + lane / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (span % kSpansPerBlock == 0) {
        rows_[half] = Reader(p_, operands_, tile_, row + half * 8, tile_.column + lane % 4 * 2);
      }
    }
    rows_[0].read_spans(rows_[1], span % kSpansPerBlock * 32, spans_[span].at);
  }

  const typename T::Params& p_;
  const Operand* operands_;
  const Tile& tile_;
  const int first_row_;
  Reader rows_[2];
  Span spans_[kSpans];
};

// A swapped tile has few elements for each thread, so all of their operands fit.
template <class T>
class OperandWindow<T, true> {
  using Reader = RowReader<typename T::Epilogue>;

 public:
  typename Reader::Values at[T::kBlocks][T::kTileM / 4][2];

  BYOC_DEVICE OperandWindow(const typename T::Params& p, const Operand* operands, const Tile& tile,
                            int first_column)
      : p_(p), operands_(operands), tile_(tile), first_column_(first_column) {}

  BYOC_DEVICE int row(int i) const { return tile_.row + i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2; }
  BYOC_DEVICE int column(int block) const {
    return tile_.column + first_column_ + block * 64 + threadIdx.x % 32 / 4;
  }

  BYOC_DEVICE void open() {
#pragma unroll
    for (int i = 0; i < T::kTileM / 4; ++i) {
      const Reader reader(p_, operands_, tile_, row(i), column(0));
#pragma unroll
      for (int j = 0; j < 2 * T::kBlocks; ++j) {
        at[j / 2][i][j % 2] = reader.template read<1>(j / 2 * 64 + j % 2 * 8);
      }
    }
  }

 private:
  const typename T::Params& p_;
  const Operand* operands_;
  const Tile& tile_;
  const int first_column_;
};

}  // namespace byoc::hopper
