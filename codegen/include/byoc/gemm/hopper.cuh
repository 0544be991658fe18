// A persistent, warp-specialised GEMM: one thread feeds a ring of stages by TMA, and one to three
// warp groups multiply them with WGMMA.
//
// A tile that the scheduler splits along K is summed through distributed shared memory in a fixed
// order, with no workspace and no atomics.
#pragma once

#include <cutlass/arch/barrier.h>
#include <cutlass/arch/reg_reconfig.h>

#include "byoc/gemm/hopper/exact.cuh"
#include "byoc/gemm/hopper/split.cuh"
#include "byoc/gemm/hopper/store.cuh"
#include "byoc/sm80/copy.cuh"

namespace byoc::hopper {

constexpr int kMaxStages = 16;
constexpr int kPrefetchBytes = 160 << 10;   // for each block; a third of L2 in all
constexpr int kMemoryLatencyCycles = 4000;  // with every multiprocessor asking at once

struct Barriers {
  cutlass::arch::ClusterTransactionBarrier full[kMaxStages];
  cutlass::arch::ClusterBarrier empty[kMaxStages];
  cutlass::arch::ClusterTransactionBarrier sums;
  cutlass::arch::ClusterBarrier prepared[kMaxStages];  // only exact kernels have room for these
};

struct RingPosition {
  int stage = 0, phase = 0;

  BYOC_DEVICE void advance(int stages) {
    if (++stage == stages) stage = 0, phase ^= 1;
  }
  // By less than a whole round.
  BYOC_DEVICE void advance(int stages, int count) {
    if ((stage += count) >= stages) stage -= stages, phase ^= 1;
  }
  BYOC_DEVICE void skip(int count, int stages) {
    phase ^= (stage + count) / stages & 1;
    stage = (stage + count) % stages;
  }
};

template <class T>
struct Block {
  using Source = typename T::Source;
  using Queue = typename T::Scheduler::template Queue<typename T::Params>;
  using Sums = std::conditional_t<T::kExact, ExactAccumulators<T>, Accumulators<T>>;
  static constexpr bool kWaits = kSchedulerWaits<typename T::Scheduler>;

  const typename T::Maps& maps;
  const typename T::Params& p;
  uint8_t* stages;
  Barriers& barriers;

  BYOC_DEVICE Tile locate(const Work& work) const {
    return p.scheduler.template locate<T::kTileM, T::kTileN, T::kGroups>(work.tile);
  }

  // Each step takes a warp tens of nanoseconds, so the consumers' warps share them.
  BYOC_DEVICE void set_up(int warp) const {
    constexpr int kWarps = T::kConsumers * 4;
    if (cute::elect_one_sync()) {
#pragma unroll 1
      for (int map = warp; map < T::kFirstEdgeMap; map += kWarps) {
        if (map == 0 ? T::kCopiers : map < T::kFirstOutputMap && T::kDecoders) continue;
        if (map < T::kFirstOutputMap ? p.k > 0 : p.tma_store[map - T::kFirstOutputMap]) {
          cute::prefetch_tma_descriptor(
              reinterpret_cast<const cute::TmaDescriptor*>(maps.at + map));
        }
      }
#pragma unroll 1
      for (int stage = warp; stage < p.stages; stage += kWarps) {
        barriers.full[stage].init(1 + T::kCopiers + (T::kDecoders ? 4 : 0));
        barriers.empty[stage].init(T::kTeams * 4 * (p.multicast ? 2 : 1));
        if constexpr (T::kPrepares) barriers.prepared[stage].init(kPreparingWarps);
      }
      if (warp == kWarps - 1) SplitSum<T>(p, barriers.sums).prepare();
      cutlass::arch::fence_barrier_init();
    }
    __syncwarp();
  }

  // Every warp calls this once, before it touches a barrier.
  BYOC_DEVICE void wait_for_barriers() const {
    asm volatile("barrier.sync 0;" ::: "memory");
    if (p.multicast) meet_cluster();
  }

  // The first tile is located while the consumers set the barriers up.
  BYOC_DEVICE void produce(Queue queue) const {
    RingPosition ring{0, 1};
    const bool elected = cute::elect_one_sync();
    bool first_tile = true;
    if (queue.done()) wait_for_barriers();
    while (!queue.done()) {
      const Work work = queue.take();
      const Tile tile = locate(work);
      const auto a = Source::template left<T>(p, maps.at, maps.at + T::kFirstEdgeMap, tile.row,
                                              p.a.batch(tile.batch),
                                              p.multicast && !p.scheduler.shares_right());
      using Right = typename Source::template Right<T>;
      Right b[T::kProducts];
#pragma unroll
      for (int i = 0; i < T::kProducts; ++i) {
        const int weight = tile.group * T::kProducts + i;
        b[i] = Right::of(maps.at + 1 + weight, maps.at + T::kFirstEdgeMap + 1 + weight, tile.column,
                         p.n[tile.group], p.b[weight].batch(tile.weights),
                         p.multicast && p.scheduler.shares_right());
      }
      if (first_tile) {
        // L2 is coherent, so operands can be on their way while the kernel before still runs.
        // Once that has ended, the prefetches would only hold up the loads.
        const int ahead = min(work.last, work.first + kPrefetchBytes / T::kStageBytes);
        if (!kWaits && (tile.row == 0 || tile.column == 0) && elected) {
#pragma unroll 1
          for (int k = work.first; k < ahead; ++k) {
            if (tile.column == 0) a.prefetch(k, queue.rank());
#pragma unroll
            for (int i = 0; i < T::kProducts; ++i) {
              if (tile.row == 0) Source::right(p, b[i]).prefetch(k, queue.rank());
            }
          }
        }
        __syncwarp();
        wait_for_barriers();
        wait_for_earlier_kernels(/*next_may_start=*/false);
        first_tile = false;
      }
      if (elected) {
#pragma unroll 1
        for (int k = work.first; k < work.last; ++k, ring.advance(p.stages)) {
          barriers.empty[ring.stage].wait(ring.phase);
          barriers.full[ring.stage].arrive_and_expect_tx(a.bytes() + T::kProducts * b[0].bytes());
          auto* full = reinterpret_cast<uint64_t*>(&barriers.full[ring.stage]);
          uint8_t* stage = stages + ring.stage * T::kStageBytes;
          a.load(stage, full, k, !work.split, queue.rank());
#pragma unroll
          for (int i = 0; i < T::kProducts; ++i) {
            Source::right(p, b[i]).load(stage + T::kABytes + i * T::kBBytes, full, k, !work.split,
                                        queue.rank());
          }
        }
      }
      __syncwarp();
    }
    // The next kernel's prefetches then fill the time in which this one no longer loads.
    let_next_kernel_start();
  }

  BYOC_DEVICE void prepare(Queue queue, int warp) const {
    RingPosition ring;
    while (!queue.done()) {
      const Work work = queue.take();
#pragma unroll 1
      for (int k = work.first; k < work.last; ++k, ring.advance(p.stages)) {
        barriers.full[ring.stage].wait(ring.phase);
        ExactColumns<T>::prepare(stages + ring.stage * T::kStageBytes, warp);
        if (threadIdx.x % 32 == 0) barriers.prepared[ring.stage].arrive();
      }
    }
  }

  // Each thread arrives at a stage's barrier once its copies have landed.
  BYOC_DEVICE void copy(Queue queue, int thread) const {
    using Loader = typename Source::template Loader<T::kTileM, T::kCopiers>;
    RingPosition ring{0, 1};
    wait_for_earlier_kernels(/*next_may_start=*/false);
    while (!queue.done()) {
      const Work work = queue.take();
      const Loader loader(p.source, locate(work), thread);
#pragma unroll 1
      for (int k = work.first; k < work.last; ++k, ring.advance(p.stages)) {
        barriers.empty[ring.stage].wait(ring.phase);
        loader.load(p.source, stages + ring.stage * T::kStageBytes, k);
        cutlass::arch::cpasync_barrier_arrive_noinc(
            reinterpret_cast<uint64_t*>(&barriers.full[ring.stage]));
      }
    }
    wait_for_copies();
  }

  BYOC_DEVICE void release(int stage) const {
    const int lane = threadIdx.x % 32;
    if (p.multicast) {
      barriers.empty[stage].arrive(lane, lane < 2);
    } else if (lane == 0) {
      barriers.empty[stage].arrive();
    }
  }

  // `ending` runs a memory latency ahead of the last MMA, and `issued` once that is on its way.
  template <class Ending, class Issued>
  BYOC_DEVICE void multiply(Sums& acc, const Work& work, RingPosition& ring, int team,
                            Ending ending, Issued issued) const {
    const uint32_t base = descriptor_address(stages);
    int k = work.first, reading = -1;
    auto run_to = [&](int last) {
#pragma unroll 1
      for (; k < last; ++k, ring.advance(p.stages)) {
        (T::kPrepares ? barriers.prepared[ring.stage] : barriers.full[ring.stage]).wait(ring.phase);
        if constexpr (T::kCopiers > 0) cutlass::arch::fence_view_async_shared();
        const uint32_t stage = base + ring.stage * T::kStageBytes;
        if constexpr (T::kExact) {
          acc.multiply(stages + ring.stage * T::kStageBytes, team, [&] {
            if (reading >= 0) release(reading);
          });
          reading = ring.stage;
        } else if constexpr (kIsFp8<typename T::Element>) {
          acc.multiply_and_promote(stage, team, [&] { release(ring.stage); });
        } else {
          acc.multiply(stage, team);
          cute::warpgroup_wait<1>();
          if (reading >= 0) release(reading);
          reading = ring.stage;
        }
      }
    };
    constexpr int kCyclesPerStage = T::kTileM * T::kTileN * T::kProducts / 32 * (T::kExact ? 3 : 1);
    run_to(work.last - 1 - kMemoryLatencyCycles / kCyclesPerStage);
    ending();
    run_to(work.last);
    issued();
    acc.wait();
    if (reading >= 0) release(reading);
  }

  BYOC_DEVICE void consume(Queue queue, const Operand* operands, uint8_t* store_buffers,
                           int warp) const {
    const int group = warp / 4, team = T::kPingpong ? 0 : group;
    Writer<T> writer(maps, p, store_buffers, warp, team);
    RingPosition ring;
    wait_for_earlier_kernels(/*next_may_start=*/false);
    for (int turn = 0; !queue.done(); ++turn) {
      const Work work = queue.take();
      if (T::kPingpong && turn % 2 != group) {
        ring.skip(kIsUneven<typename T::Params> ? work.last : p.depth_tiles, p.stages);
        continue;
      }
      Sums acc;
      Tile tile;
      OperandWindow<T> window(p, operands, tile, writer.first_row());
      if (T::kPingpong && turn > 0) cutlass::arch::NamedBarrier::sync(256, group);
      multiply(
          acc, work, ring, team, [&] { tile = locate(work), window.open(); },
          [&] {
            if (T::kPingpong && !queue.done()) cutlass::arch::NamedBarrier::arrive(256, 1 - group);
          });
      if constexpr (!T::kPingpong) {
        if (work.split && !SplitSum<T>(p, barriers.sums).run(acc, stages, warp)) continue;
      }
      writer.write(tile, acc, window);
    }
    writer.drain();
  }
};

template <class T>
BYOC_DEVICE void gemm(const typename T::Maps& maps, const typename T::Params& p,
                      const Operand* operands) {
  extern __shared__ __align__(1024) uint8_t smem[];
  uint8_t* stages = smem + T::kStoreBytes;
  auto& barriers = *reinterpret_cast<Barriers*>(stages + p.stages * T::kStageBytes);
  const Block<T> block{maps, p, stages, barriers};
  // The shuffle tells the compiler that a warp agrees, which puts descriptors in uniform registers.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  constexpr int kProducerWarp = T::kConsumers * 4;

  if (Block<T>::kWaits && warp < kProducerWarp) block.set_up(warp);  // ahead of the queue's wait

  // No block may leave while its partner can still reach its barriers. A split sum sees to that.
  const typename Block<T>::Queue queue(p);
  const bool splits = queue.ends_in_a_split();
  if (warp >= kProducerWarp) {
    if constexpr (T::kConsumers > 1) cutlass::arch::warpgroup_reg_dealloc<T::kProducerRegisters>();
    if constexpr (T::kDecoders > 0) {
      T::Source::produce(block, queue, warp - kProducerWarp);
    } else if (warp == kProducerWarp) {
      block.produce(queue);
    } else {
      block.wait_for_barriers();
      if constexpr (T::kExact) block.prepare(queue, warp - kProducerWarp - 1);
      if constexpr (T::kCopiers > 0) block.copy(queue, threadIdx.x - (kProducerWarp + 1) * 32);
    }
    __syncwarp();
    if (splits || p.multicast) meet_cluster();
  } else {
    if constexpr (!Block<T>::kWaits) block.set_up(warp);
    block.wait_for_barriers();
    if constexpr (T::kConsumers > 1) cutlass::arch::warpgroup_reg_alloc<T::kConsumerRegisters>();
    block.consume(queue, operands, smem, warp);
    if (!splits && p.multicast) meet_cluster();
  }
}

}  // namespace byoc::hopper

#define BYOC_HOPPER_GEMM(name, Config, Epilogue)                                         \
  using Kernel = byoc::hopper::Traits<Config, Epilogue>;                                 \
  extern "C" __global__ void __launch_bounds__(Kernel::kThreads, 1)                      \
      name(const __grid_constant__ byoc::ParamsOf<Config> params,                        \
           const __grid_constant__ byoc::OperandsOf<Epilogue, Config::kGroups> operands, \
           const __grid_constant__ Kernel::Maps maps) {                                  \
    byoc::hopper::gemm<Kernel>(maps, params, operands.at);                               \
  }
