// A GEMM for Ampere and later: cp.async fills a ring of stages, and warps multiply with mma.sync.
// It takes every layout and alignment, so on Hopper it serves what TMA and WGMMA cannot.
#pragma once

#include "byoc/gemm/epilogue.cuh"
#include "byoc/sm80/copy.cuh"
#include "byoc/sm80/mma.cuh"

namespace byoc::multistage {

// One matrix's share of a stage: `Extent` of M or N by 128 bytes of K, in its own major order.
template <class Element, int Extent, bool KMajor, int Threads>
struct Panel {
  static constexpr int kSize = sizeof(Element), kThreads = Threads;
  static constexpr int kDepth = kDepthBytes / kSize;
  static constexpr int kLines = KMajor ? Extent : kDepth;
  static constexpr int kLineBytes = KMajor ? kDepthBytes : Extent * kSize;
  static constexpr int kChunks = kLineBytes / 16;
  static constexpr int kBytes = Extent * kDepthBytes;
  static constexpr int kLinesPerPass = Threads / kChunks;
  static_assert(kLines % kLinesPerPass == 0);

  // Spreads the lines that a warp reads at once over the banks.
  BYOC_DEVICE static int offset(int line, int byte) {
    int key = KMajor || kSize == 2 ? line : kSize == 4 ? line * 2 : line / 4;
    return line * kLineBytes + (byte ^ (key & 7 & (kChunks - 1)) * 16);
  }

  // What lies outside the matrix becomes zeros.
  BYOC_DEVICE static void load(uint8_t* smem, const Matrix& matrix, int64_t batch_offset, int first,
                               int extent, int depth_tile, int k) {
    const int line = threadIdx.x / kChunks, byte = threadIdx.x % kChunks * 16;
    const int first_line = (KMajor ? first : depth_tile * kDepth) + line;
    const int first_element = (KMajor ? depth_tile * kDepth : first) + byte / kSize;
    const int lines = (KMajor ? extent : k) - first_line;
    const int bytes = min(max((KMajor ? k : extent) - first_element, 0), 16 / kSize) * kSize;
    const auto* origin = static_cast<const uint8_t*>(matrix.data);
    const uint8_t* source =
        origin + (batch_offset + first_line * matrix.leading + first_element) * kSize;
    const int64_t pass_stride = kLinesPerPass * matrix.leading * kSize;

    auto for_chunks = [&](auto copy) {
#pragma unroll
      for (int pass = 0; pass < kLines / kLinesPerPass; ++pass) {
        copy(smem + offset(line + pass * kLinesPerPass, byte), source + pass * pass_stride,
             pass * kLinesPerPass < lines ? bytes : 0);
      }
    };
    if (matrix.alignment >= 16) {
      for_chunks([&](uint8_t* to, const uint8_t* from, int valid) {
        copy_async(cute::cast_smem_ptr_to_uint(to), valid ? from : origin, valid);
      });
    } else if (kSize == 4 || matrix.alignment >= 4) {
      for_chunks([&](uint8_t* to, const uint8_t* from, int valid) {
#pragma unroll
        for (int at = 0; at < 16; at += 4) {
          asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(
                           cute::cast_smem_ptr_to_uint(to + at)),
                       "l"(at < valid ? from + at : origin), "r"(min(max(valid - at, 0), 4))
                       : "memory");
        }
      });
    } else if constexpr (kSize < 4) {
      using Bits = std::conditional_t<kSize == 1, uint8_t, uint16_t>;
      for_chunks([&](uint8_t* to, const uint8_t* from, int valid) {
        uint32_t words[4] = {};
#pragma unroll
        for (int at = 0; at < 16; at += kSize) {
          uint32_t bits = at < valid ? *reinterpret_cast<const Bits*>(from + at) : 0;
          words[at / 4] |= bits << at % 4 * 8;
        }
        *reinterpret_cast<uint4*>(to) = {words[0], words[1], words[2], words[3]};
      });
    }
  }

  // 16 of M or N by 32 bytes of K, in the register order of mma.sync's first operand.
  BYOC_DEVICE static void fragment(const uint8_t* smem, int first, int step, uint32_t (&r)[4]) {
    const int lane = threadIdx.x % 32;
    auto at = [&](int line, int byte) -> const cute::uint128_t& {
      return *reinterpret_cast<const cute::uint128_t*>(smem + offset(line, byte));
    };
    if constexpr (KMajor) {
      cute::SM75_U32x4_LDSM_N::copy(at(first + lane % 16, step * 32 + lane / 16 * 16), r[0], r[1],
                                    r[2], r[3]);
    } else if constexpr (kSize == 2) {
      cute::SM75_U16x8_LDSM_T::copy(
          at(step * 16 + lane / 16 * 8 + lane % 8, first * 2 + lane / 8 % 2 * 16), r[0], r[1], r[2],
          r[3]);
    } else {
      // ldmatrix transposes 16-bit elements only.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int line = (step * 32 + i / 2 * 16 + lane % 4 * 4) / kSize;
        const int byte = (first + i % 2 * 8 + lane / 4) * kSize;
        if constexpr (kSize == 4) {
          r[i] = *reinterpret_cast<const uint32_t*>(smem + offset(line, byte));
        } else {
          r[i] = 0;
#pragma unroll
          for (int j = 0; j < 4; ++j) r[i] |= uint32_t{smem[offset(line + j, byte)]} << 8 * j;
        }
      }
    }
  }
};

// `Config` gives Atom, ElementA, ElementB, kTf32, kTileM, kTileN, kWarpsM, kWarpsN, kStages,
// kAKMajor, kBKMajor, kGroups, Scheduler and Source.
template <class Config, class Epilogue>
struct Kernel {
  using ElementA = typename Config::ElementA;
  using ElementB = typename Config::ElementB;
  using Acc = std::conditional_t<std::is_integral_v<ElementA>, int, float>;
  using Out = typename Epilogue::Out;
  using Params = ParamsOf<Config>;
  using Source = typename Config::Source;
  static constexpr int kThreads = Config::kWarpsM * Config::kWarpsN * 32;
  static constexpr int kProducts = Epilogue::kProducts;
  static constexpr int kWarpRows = Config::kTileM / Config::kWarpsM;
  static constexpr int kWarpColumns = Config::kTileN / Config::kWarpsN;
  using PanelA = Panel<ElementA, Config::kTileM, Config::kAKMajor, kThreads>;
  using PanelB = Panel<ElementB, Config::kTileN, Config::kBKMajor, kThreads>;
  static constexpr int kStageBytes = PanelA::kBytes + kProducts * PanelB::kBytes;

  Acc acc[kProducts][kWarpRows / 16][kWarpColumns / 8][4] = {};
  const int warp_row = threadIdx.x / 32 / Config::kWarpsN * kWarpRows;
  const int warp_column = threadIdx.x / 32 % Config::kWarpsN * kWarpColumns;

  BYOC_DEVICE void multiply(const uint8_t* stage, int step) {
    uint32_t raw[4];
    sm80::Fragment<ElementA, Config::kTf32> a[kWarpRows / 16];
#pragma unroll
    for (int i = 0; i < kWarpRows / 16; ++i) {
      PanelA::fragment(stage, warp_row + i * 16, step, raw);
      a[i].set(raw);
    }
#pragma unroll
    for (int product = 0; product < kProducts; ++product) {
#pragma unroll
      for (int j = 0; j < kWarpColumns / 16; ++j) {
        sm80::Fragment<ElementB, Config::kTf32> b;
        PanelB::fragment(stage + PanelA::kBytes + product * PanelB::kBytes, warp_column + j * 16,
                         step, raw);
        b.set(raw);
#pragma unroll
        for (int i = 0; i < kWarpRows / 8; ++i) {
          a[i / 2].template multiply<typename Config::Atom>(acc[product][i / 2][j * 2 + i % 2], b,
                                                            i % 2);
        }
      }
    }
  }

  BYOC_DEVICE void write(const Params& p, const Operand* operands, const Tile& tile) const {
    const int lane = threadIdx.x % 32, column = tile.column + warp_column + lane % 4 * 2;
#pragma unroll
    for (int i = 0; i < kWarpRows / 8; ++i) {
      const int row = tile.row + warp_row + i * 8 + lane / 4;
      if (row >= p.m) return;
      if (!has_row(p, tile, row)) continue;
      const RowReader<Epilogue> reader(p, operands, tile, row, column);
      Pair<Out> pairs[kWarpColumns / 8];
#pragma unroll
      for (int j = 0; j < kWarpColumns / 8; ++j) {
        pairs[j] = reader.apply_pair(
            [&](int product, int which) { return acc[product][i / 2][j][i % 2 * 2 + which]; },
            reader.read(j * 8));
      }
      Out* out = output_row<Out>(p, tile, row) + column;
#pragma unroll
      for (int j = 0; j < kWarpColumns / 8; ++j) {
        if constexpr (Epilogue::kRagged) {
          if (j * 8 < reader.columns) out[j * 8] = pairs[j].at[0];
          if (j * 8 + 1 < reader.columns) out[j * 8 + 1] = pairs[j].at[1];
        } else if (j * 8 < reader.columns) {
          *reinterpret_cast<Pair<Out>*>(out + j * 8) = pairs[j];
        }
      }
    }
  }

  BYOC_DEVICE void run(const Params& p, const Operand* operands) {
    extern __shared__ __align__(128) uint8_t smem[];
    constexpr int kStages = Config::kStages;
    if (!p.scheduler.has(blockIdx.x)) return;
    const Tile tile =
        p.scheduler.template locate<Config::kTileM, Config::kTileN, Config::kGroups>(blockIdx.x);
    const Matrix* b = p.b + tile.group * kProducts;
    const typename Source::template Left<Params, PanelA> a(p, tile);
    int64_t b_offset[kProducts];
#pragma unroll
    for (int i = 0; i < kProducts; ++i) b_offset[i] = b[i].batch(tile.weights);
    int depth_tiles = p.depth_tiles;
    if constexpr (kIsUneven<Params>) depth_tiles = p.source.depth_tiles(tile.batch);
    wait_for_earlier_kernels();

    // The first turns only load, to fill the ring.
#pragma unroll 1
    for (int k = 1 - kStages; k < depth_tiles; ++k) {
      const uint8_t* current = smem + (k + kStages) % kStages * kStageBytes;
      if (k >= 0) {
        cute::cp_async_wait<kStages - 2>();
        __syncthreads();
        multiply(current, 0);
      }
      if (const int ahead = k + kStages - 1; ahead < depth_tiles) {
        uint8_t* stage = smem + ahead % kStages * kStageBytes;
        a.load(stage, ahead);
#pragma unroll
        for (int i = 0; i < kProducts; ++i) {
          Source::template load_right<PanelB>(p, stage + PanelA::kBytes + i * PanelB::kBytes,
                                              tile.group * kProducts + i, b_offset[i], tile.column,
                                              p.n[tile.group], ahead);
        }
      }
      cute::cp_async_fence();
      if (k >= 0) {
#pragma unroll
        for (int step = 1; step < kDepthBytes / 32; ++step) multiply(current, step);
      }
    }
    write(p, operands, tile);
  }
};

}  // namespace byoc::multistage

#define BYOC_MULTISTAGE_GEMM(name, Config, Epilogue)                                       \
  using Kernel = byoc::multistage::Kernel<Config, Epilogue>;                               \
  extern "C" __global__ void __launch_bounds__(Kernel::kThreads)                           \
      name(const __grid_constant__ byoc::ParamsOf<Config> params,                          \
           const __grid_constant__ byoc::OperandsOf<Epilogue, Config::kGroups> operands) { \
    Kernel().run(params, operands.at);                                                     \
  }
