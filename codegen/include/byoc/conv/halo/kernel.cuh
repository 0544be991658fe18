// A convolution of 16-bit floats on tensor cores, for groups narrower than a GEMM's tiles.
//
// A block brings the pixels under its tile to shared memory once, for a slab of a few groups. Each
// warp then takes some filters of one group over a slice of the tile. The sum runs over pieces: 8
// channels under one tap. The four lanes that share a row of an MMA each load another piece, of
// the image and of the ODHWI filter alike, so no group ever meets another's values.
#pragma once

#include "byoc/conv/finish.cuh"
#include "byoc/conv/halo/params.h"
#include "byoc/sm80/half_mma.cuh"

namespace byoc::halo {

template <int Count, int Taps, int Stride, int Dilation>
struct Side {
  static constexpr int kCount = Count, kTaps = Taps, kStride = Stride, kDilation = Dilation;
  static constexpr int kSpan = (Count - 1) * Stride + (Taps - 1) * Dilation + 1;
};

// The host's branch is for a simulation.
template <class Piece>
BYOC_DEVICE void fetch_or_zero(Piece& to, const void* from, bool inside) {
#ifdef __CUDA_ARCH__
  const uint32_t address = __cvta_generic_to_shared(&to);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
               "r"(inside ? 16 : 0)
               : "memory");
#else
  to = Piece::read_or_zeros(from, inside);
#endif
}

// `Config` gives Element, the sides Z, Y and X, the kDepth and kFilters of a group, the kGroups of
// a slab, the kSlices of a tile, and a warp's kBlocks of 8 filters. kPitch and kLine are the pieces
// from one pixel and from one line to the next in shared memory. With kPaired, a group stands for
// two of 4 channels. With kStaged, sums pass through shared memory, to be stored in longer runs.
template <class Config, class Epilogue>
struct Block {
  using Element = typename Config::Element;
  using Z = typename Config::Z;
  using Y = typename Config::Y;
  using X = typename Config::X;
  using Piece = Pack<Element, 8>;
  using Weights = Pack<Element, Config::kPaired ? 4 : 8>;
  static constexpr bool kStaged = Config::kStaged;
  static constexpr int kBlocks = Config::kBlocks, kPitch = Config::kPitch, kLine = Config::kLine;
  using Finish = Finisher<Epilogue, kStaged ? 8 : 2 * kBlocks>;
  static constexpr int kPerTap = Config::kDepth / 8, kPerPixel = Config::kGroups * kPerTap;
  static constexpr int kPieces = Z::kTaps * Y::kTaps * X::kTaps * kPerTap;
  static constexpr int kRounds = (kPieces + 3) / 4, kLines = Z::kTaps * Y::kSpan;
  static constexpr int kColumns = Config::kGroups * Config::kFilters;
  static constexpr int kAcross = kColumns / (8 * kBlocks), kSlices = Config::kSlices;
  static constexpr int kThreads = kAcross * kSlices * 32, kPixels = Y::kCount * X::kCount;
  static constexpr int kTiles = (kPixels + 16 * kSlices - 1) / (16 * kSlices);  // of one warp
  static constexpr bool kIsUnrolled = kRounds <= 9;
  // The rounds whose weights are on their way.
  static constexpr int kMostAhead = kBlocks > 3 ? 2 : 3;
  static constexpr int kAhead = kRounds < kMostAhead ? kRounds : kMostAhead;

  // The sums of a pixel lie as the first halves of its pieces and then the second ones, each
  // padded by a half, so that neither the warps that write them nor those that read meet in a bank.
  static constexpr int kHalves = kColumns / 8 + 1, kRows = kStaged ? kSlices * kTiles * 16 : 1;
  union Shared {
    Piece pixels[kLines * kLine];
    Pack<float, 4> sums[kRows][2][kHalves];
    Pair<float> pairs[kRows][2][kHalves][2];
  };

  const HaloParams& p;
  Shared& shared;
  const int image, plane, top, left, slab;
  const int lane = threadIdx.x % 32, first_filter = threadIdx.x / 32 % kAcross * 8 * kBlocks;
  const int first_pixel = kSlices > 1 ? threadIdx.x / 32 / kAcross * kTiles * 16 : 0;
  float sums[kTiles][Config::kPaired ? 2 : kBlocks][4] = {};

  // A single line takes any dilation up to X's, so that the layers of a stack share a kernel.
  BYOC_DEVICE int dilation() const { return kLines == 1 ? p.dilation : X::kDilation; }

  BYOC_DEVICE void load_pixels() const {
    constexpr int kPerPass = kThreads / kPerPixel, kCount = kLines * X::kSpan;
    const uint32_t count = kCount - (X::kTaps - 1) * (X::kDilation - dilation());
    const int piece = threadIdx.x % kPerPixel, channel = (slab * kPerPixel + piece) * 8;
    const int z = plane * Z::kStride - p.z.before, y = top * Y::kStride - p.y.before;
    const int x = left * X::kStride - p.x.before;
    const int64_t first_line = (int64_t{image} * p.z.size + z) * p.y.size + y;
    const auto* corner =
        static_cast<const Element*>(p.image) + (first_line * p.x.size + x) * p.channels + channel;
    if (threadIdx.x >= kPerPass * kPerPixel || channel >= p.channels) return;
#pragma unroll 8
    for (int first = 0; first < kCount; first += kPerPass) {
      const uint32_t pixel = first + threadIdx.x / kPerPixel, line = pixel / X::kSpan;
      if (pixel >= count) break;
      const uint32_t deep = Z::kTaps > 1 ? line / Y::kSpan * Z::kDilation : 0;
      const uint32_t down = Z::kTaps > 1 ? line % Y::kSpan : line, along = pixel % X::kSpan;
      const bool inside = (z + deep < uint32_t(p.z.size)) & (y + down < uint32_t(p.y.size)) &
                          (x + along < uint32_t(p.x.size));
      const int64_t offset = (int64_t{deep} * p.y.size + down) * p.x.size + along;
      fetch_or_zero(shared.pixels[line * kLine + along * kPitch + piece],
                    corner + offset * p.channels, inside);
    }
#ifdef __CUDA_ARCH__
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  }

  BYOC_DEVICE void load_weights(Weights (&weights)[kBlocks], int round) const {
    // A warp past the last group takes any filters, since its sums are not stored.
    const int first = min(slab * kColumns + first_filter, p.columns - 8 * kBlocks);
    // Sums that a lane stores itself must be those of neighbouring filters.
    const int filter = first + (kStaged ? lane / 4 : lane / 8 * 2 * kBlocks + lane / 4 % 2);
    const int piece = round * 4 + lane % 4;
    const auto* from = static_cast<const Weights*>(p.filter) + int64_t{filter} * kPieces + piece;
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      weights[block] = {};
      if (piece < kPieces) weights[block] = from[block * (kStaged ? 8 : 2) * kPieces];
    }
  }

  // An MMA wants the words of two pixels in turn, so they must move to other registers. ptxas moves
  // them again for each MMA, unless they come from an operation. It cannot tell that this one's
  // operand is zero.
  BYOC_DEVICE void move_once(Piece& piece) const {
#pragma unroll
    for (uint32_t& word : piece.words) word ^= p.channels >> 31;
  }

  BYOC_DEVICE void multiply(const Weights (&weights)[kBlocks], int round) {
    const uint32_t piece = round * 4 + lane % 4, tap = piece / kPerTap;
    const uint32_t row = tap / X::kTaps, deep = Z::kTaps > 1 ? row / Y::kTaps : 0;
    const Piece* from = shared.pixels + first_filter / Config::kFilters * kPerTap +
                        (deep * Y::kSpan + (row - deep * Y::kTaps) * Y::kDilation) * kLine +
                        tap % X::kTaps * dilation() * kPitch + piece % kPerTap;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      Piece rows[2] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t pixel = min(first_pixel + tile * 16 + half * 8 + lane / 4, kPixels - 1);
        const int at =
            pixel / X::kCount * Y::kStride * kLine + pixel % X::kCount * X::kStride * kPitch;
        if (kPieces % 4 == 0 || piece < kPieces) rows[half] = from[at];
        if constexpr (kBlocks > 2 && kIsUnrolled) move_once(rows[half]);
      }
#pragma unroll
      for (int i = 0; i < 2 * kBlocks; ++i) {
        const int half = i / kBlocks, block = i % kBlocks;
        sm80::half_mma<Element>(sums[tile][Config::kPaired ? half : block],
                                rows[0].words + 2 * half, rows[1].words + 2 * half,
                                weights[block].words + (Config::kPaired ? 0 : 2 * half));
      }
    }
  }

  // Of this lane's `row`-th pixel.
  BYOC_DEVICE float sum(int row, int block, int which) const {
    const float own = sums[row / 2][block][row % 2 * 2 + which];
    const float other = sums[row / 2][Config::kPaired ? 1 : block][row % 2 * 2 + which];
    return lane & 2 ? other : own;
  }

  // The number of one of the tile's pixels in the output, or -1.
  BYOC_DEVICE int output_of(uint32_t pixel) const {
    const uint32_t y = pixel / X::kCount, x = pixel % X::kCount;
    const int corner = ((image * p.z.outputs + plane) * p.y.outputs + top) * p.x.outputs + left;
    const uint32_t rows = min(p.y.outputs - top, Y::kCount), columns = p.x.outputs - left;
    return y < rows && x < columns ? int(corner + y * p.x.outputs + x) : -1;
  }

  BYOC_DEVICE void store_own(const Operand* operands) const {
    constexpr int kAtOnce = kTiles % 2 ? 2 : 4;
    const int column = slab * kColumns + first_filter + lane % 4 * 2 * kBlocks;
    if (column >= p.columns) return;
    const Finish finisher(operands, p.out, column, p.columns);
#pragma unroll
    for (int first = 0; first < 2 * kTiles; first += kAtOnce) {
      typename Finish::Values values[kAtOnce];
      int outputs[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        outputs[i] = output_of(first_pixel + (first + i) * 8 + lane / 4);
        values[i] = finisher.read(max(outputs[i], 0));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        float own[2 * kBlocks];
#pragma unroll
        for (int j = 0; j < 2 * kBlocks; ++j) own[j] = sum(first + i, j / 2, j % 2);
        if (outputs[i] >= 0) finisher.store(outputs[i], own, values[i]);
      }
    }
  }

  BYOC_DEVICE void hand_over_sums() const {
#pragma unroll
    for (int i = 0; i < kTiles * 2; ++i) {
      auto& pairs = shared.pairs[first_pixel + i * 8 + lane / 4][lane % 4 / 2];
#pragma unroll
      for (int block = 0; block < kBlocks; ++block) {
        pairs[first_filter / 8 + block][lane % 2] = {{sum(i, block, 0), sum(i, block, 1)}};
      }
    }
  }

  BYOC_DEVICE void store_staged(const Operand* operands) const {
    constexpr int kPerPass = kThreads / (kColumns / 8), kAtOnce = 4;
    const int piece = threadIdx.x % (kColumns / 8), column = slab * kColumns + piece * 8;
    if (threadIdx.x >= kPerPass * (kColumns / 8) || column >= p.columns) return;
    const Finish finisher(operands, p.out, column, p.columns);
#pragma unroll 1
    for (uint32_t first = threadIdx.x / (kColumns / 8); first < kPixels;
         first += kAtOnce * kPerPass) {
      typename Finish::Values values[kAtOnce];
      int outputs[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        outputs[i] = output_of(first + i * kPerPass);
        values[i] = finisher.read(max(outputs[i], 0));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (outputs[i] < 0) continue;
        const auto& staged = shared.sums[first + i * kPerPass];
        const Pack<float, 4> low = staged[0][piece], high = staged[1][piece];
        const float own[8] = {low[0], low[1], low[2], low[3], high[0], high[1], high[2], high[3]};
        finisher.store(outputs[i], own, values[i]);
      }
    }
  }

  BYOC_DEVICE void accumulate() {
    Weights weights[kAhead][kBlocks];
#pragma unroll
    for (int round = 0; round < kAhead; ++round) load_weights(weights[round], round);
    load_pixels();
    __syncthreads();
    constexpr int kUnrolled = kIsUnrolled ? 5 : 1;
#pragma unroll kUnrolled
    for (int first = 0; first < kRounds; first += kAhead) {
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i < kRounds) multiply(weights[i], first + i);
        load_weights(weights[i], first + i + kAhead);
      }
    }
  }

  BYOC_DEVICE static void run(const HaloParams& p, const Operand* operands, Shared& shared) {
    int slab = blockIdx.x;
    int x = p.slabs.split(slab);
    int y = p.x.tiles.split(x);
    int z = p.y.tiles.split(y);
    const int image = p.z.tiles.split(z);
    Block block{p, shared, image, z, y * Y::kCount, x * X::kCount, slab};
    wait_for_earlier_kernels();
    block.accumulate();
    if constexpr (kStaged) {
      __syncthreads();
      block.hand_over_sums();
      __syncthreads();
      block.store_staged(operands);
    } else {
      block.store_own(operands);
    }
  }
};

}  // namespace byoc::halo

#define BYOC_HALO_CONV(name, Config, Epilogue)                                      \
  using Kernel = byoc::halo::Block<Config, Epilogue>;                               \
  extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Config::kResident) \
      name(const __grid_constant__ byoc::HaloParams params,                         \
           const __grid_constant__ Kernel::Finish::Arguments operands) {            \
    __shared__ Kernel::Shared shared;                                               \
    Kernel::run(params, operands.at, shared);                                       \
  }
