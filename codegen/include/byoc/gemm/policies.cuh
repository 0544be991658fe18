// What the GEMM kernels ask of their two policies. Each is a member of the kernel's parameters `p`,
// which the type of the same name fills in on the host; gemm/launch.h says how.
//
// A scheduler says which block computes which tile. Every kernel uses
//   bool has(index)                          whether this number below `p.tiles` is a tile's
//   Tile locate<TileM, TileN, Groups>(index)
// and the persistent one, whose blocks take many tiles, also
//   Queue<Params>(p)                         this block's work, the same for each of its warps:
//     bool done(), Work take()               whole tiles, then at most one share of a split one
//     bool ends_in_a_split()
//     int rank()                             the block's place in its cluster
//   bool shares_right()                      which operand a multicast pair has in common
// The kernel in front may still be running, so one that reads memory first calls
// `wait_for_earlier_kernels(false)`, and may say so with `kWaits`.
//
// A source brings a tile's operands to shared memory, one depth tile at a time. It has a type for
// each main loop, which states its interface: gemm/dense/ has the plainest.
//
// An uneven source has matrices that differ in depth, and whose results lie among each other in
// the output. Its scheduler gives work of the right depth, and it also has
//   int depth_tiles(batch)
//   Place place(batch, row)                  where that row's first element goes
//   int row_length()                         of the output
#pragma once

#include <type_traits>

#include "byoc/gemm/params.h"

namespace byoc {

struct Tile {
  int batch;        // of the left operand and the output
  int group;        // which output it belongs to
  int row, column;  // of its first element
  int weights;      // which matrix of the right operand's batch it multiplies by
};

// A tile, or one block's share of its depth.
struct Work {
  int tile, first, last;
  bool split;
};

// In the output, as the epilogue's operands count it too. A negative row is not stored.
struct Place {
  int row, column;
};

template <class Params, class = void>
constexpr bool kIsUneven = false;
template <class Scheduler, class Source>
constexpr bool kIsUneven<GemmParams<Scheduler, Source>, std::void_t<decltype(&Source::place)>> =
    true;

template <class Scheduler, class = void>
constexpr bool kSchedulerWaits = false;
template <class Scheduler>
constexpr bool kSchedulerWaits<Scheduler, std::enable_if_t<Scheduler::kWaits>> = true;

template <class Config>
using ParamsOf = GemmParams<typename Config::Scheduler, typename Config::Source>;

}  // namespace byoc
