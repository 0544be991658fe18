// Enough of CUDA, and of an entry point's surroundings, to run a plain kernel on the CPU.
// Each thread of a block is a fiber. Each tensor ends at a page that may not be touched.
#include <math.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#define __CUDACC__
#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct CUtensorMap {};
struct dim3 {
  unsigned x, y, z;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
inline dim3 threadIdx, blockIdx, blockDim, gridDim;

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
template <class A, class B>
std::common_type_t<A, B> min(A a, B b) {
  return b < a ? b : a;
}
template <class A, class B>
std::common_type_t<A, B> max(A a, B b) {
  return a < b ? b : a;
}

// A float of fewer bits. Those of one byte saturate, as CUDA's do.
template <class Bits, int kFraction, bool kHasInfinity = true>
struct SmallFloat {
  static constexpr int kSign = 1 << (8 * sizeof(Bits) - 1), kOne = 1 << kFraction;
  static constexpr int kBias = kSign / kOne / 2 - 1, kEnd = kSign - (kHasInfinity ? kOne : 1);
  Bits bits;

  SmallFloat() = default;
  SmallFloat(float x) {
    int code = kEnd;
    if (isfinite(x)) {
      const int exponent = x == 0 ? 1 - kBias : std::max(ilogbf(x), 1 - kBias);
      code = (exponent + kBias - 1) * kOne + int(rintf(ldexpf(fabsf(x), kFraction - exponent)));
    }
    code = isnan(x) ? kSign - 1 : std::min(code, kEnd - (sizeof(Bits) == 1));
    bits = code | (signbit(x) ? kSign : 0);
  }
  operator float() const {
    const int code = bits & (kSign - 1), exponent = std::max(code / kOne, 1);
    const float size = code < kEnd ? ldexpf(code - (exponent - 1) * kOne, exponent - kBias - kFraction)
                       : code == kEnd && kHasInfinity ? INFINITY
                                                      : NAN;
    return bits & kSign ? -size : size;
  }
};
using __half = SmallFloat<uint16_t, 10>;
using __nv_bfloat16 = SmallFloat<uint16_t, 7>;
using __nv_fp8_e4m3 = SmallFloat<uint8_t, 3, false>;
using __nv_fp8_e5m2 = SmallFloat<uint8_t, 2>;
template <class T>
struct alignas(4) TwoOf {
  T x, y;
};
using __half2 = TwoOf<__half>;
using __nv_bfloat162 = TwoOf<__nv_bfloat16>;
inline __half2 __floats2half2_rn(float x, float y) { return {x, y}; }
inline __nv_bfloat162 __floats2bfloat162_rn(float x, float y) { return {x, y}; }
inline float2 __half22float2(__half2 pair) { return {pair.x, pair.y}; }
inline float2 __bfloat1622float2(__nv_bfloat162 pair) { return {pair.x, pair.y}; }
#define OF_TWO(name, sign)                             \
  template <class T>                                   \
  TwoOf<T> name(TwoOf<T> a, TwoOf<T> b) {              \
    return {float(a.x) sign b.x, float(a.y) sign b.y}; \
  }
OF_TWO(__hadd2_rn, +) OF_TWO(__hsub2_rn, -) OF_TWO(__hmul2_rn, *)
template <class T>
TwoOf<T> __hfma2(TwoOf<T> a, TwoOf<T> b, TwoOf<T> c) {
  return {fmaf(a.x, b.x, c.x), fmaf(a.y, b.y, c.y)};
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i)
    word |= ((uint64_t{high} << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
  return word;
}

namespace simulator {

constexpr int kMostThreads = 1024, kStackBytes = 1 << 16;
enum class State { kRunning, kAtBlockBarrier, kAtWarpBarrier, kDone };
struct Thread {
  ucontext_t context;
  State state;
  uint64_t shuffled;
};
inline Thread threads[kMostThreads];
inline ucontext_t scheduler;
inline int current;
inline std::function<void()> kernel;
inline std::string failure;
alignas(1024) inline unsigned char dynamic_shared[228 << 10];

inline void stop_at(State state) {
  threads[current].state = state;
  swapcontext(&threads[current].context, &scheduler);
}

inline bool release(int first, int end, State barrier, bool done_counts) {
  auto arrived = [&](Thread& t) { return t.state == barrier; };
  auto accounted = [&](Thread& t) { return arrived(t) || (done_counts && t.state == State::kDone); };
  if (!std::all_of(threads + first, threads + end, accounted)) return false;
  if (std::none_of(threads + first, threads + end, arrived)) return false;
  for (int i = first; i < end; ++i)
    if (arrived(threads[i])) threads[i].state = State::kRunning;
  return true;
}

// A warp runs on until it meets the block, and odd blocks go backward: a missing barrier shows.
inline void run_block(int count) {
  static char* const stacks = new char[kMostThreads * kStackBytes];
  memset(dynamic_shared, 0xff, sizeof(dynamic_shared));
  for (int i = 0; i < count; ++i) {
    getcontext(&threads[i].context);
    threads[i].context.uc_stack = {stacks + i * kStackBytes, 0, kStackBytes};
    threads[i].state = State::kRunning;
    makecontext(&threads[i].context, +[] { kernel(), stop_at(State::kDone); }, 0);
  }
  const int warps = (count + 31) / 32;
  do {
    for (int turn = 0; turn < warps; ++turn) {
      const int first = 32 * (blockIdx.x % 2 ? warps - 1 - turn : turn), end = min(first + 32, count);
      do {
        for (current = first; current < end; ++current) {
          if (threads[current].state != State::kRunning) continue;
          threadIdx = {current % blockDim.x, current / blockDim.x, 0};
          swapcontext(&scheduler, &threads[current].context);
          if (!failure.empty()) throw std::runtime_error(std::exchange(failure, ""));
        }
      } while (release(first, end, State::kAtWarpBarrier, false));
    }
  } while (release(0, count, State::kAtBlockBarrier, true));
  if (!std::all_of(threads, threads + count, [](Thread& t) { return t.state == State::kDone; }))
    throw std::runtime_error("RuntimeError: some threads wait for others that never come");
}

template <class... Parameters, size_t... I>
void call_with(void (*function)(Parameters...), void** arguments, std::index_sequence<I...>) {
  function(*static_cast<Parameters*>(arguments[I])...);
}

struct Entry {
  std::function<void(void**)> call;
  template <class... Parameters>
  Entry(void (*function)(Parameters...))
      : call([function](void** arguments) {
          call_with(function, arguments, std::index_sequence_for<Parameters...>{});
        }) {}
};

}  // namespace simulator

inline void __syncthreads() { simulator::stop_at(simulator::State::kAtBlockBarrier); }
inline void __syncwarp(unsigned = ~0u) { simulator::stop_at(simulator::State::kAtWarpBarrier); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  using namespace simulator;
  memcpy(&threads[current].shuffled, &value, sizeof(T));
  __syncwarp();
  memcpy(&value, &threads[current / 32 * 32 + lane % 32].shuffled, sizeof(T));
  __syncwarp();
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, simulator::current ^ distance);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = simulator::current % 32;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}
inline unsigned __reduce_add_sync(unsigned mask, unsigned value) {
  for (int distance = 1; distance < 32; distance *= 2)
    value += __shfl_xor_sync(mask, value, distance);
  return value;
}
inline unsigned __reduce_max_sync(unsigned mask, unsigned value) {
  for (int distance = 1; distance < 32; distance *= 2)
    value = max(value, __shfl_xor_sync(mask, value, distance));
  return value;
}
inline unsigned __reduce_min_sync(unsigned mask, unsigned value) {
  return ~__reduce_max_sync(mask, ~value);
}
inline unsigned __match_any_sync(unsigned, int value) {
  using namespace simulator;
  unsigned equals = 0;
  threads[current].shuffled = value;
  __syncwarp();
  for (int lane = 0; lane < 32; ++lane)
    equals |= unsigned(threads[current / 32 * 32 + lane].shuffled == value) << lane;
  __syncwarp();
  return equals;
}
inline int atomicAdd(int* to, int value) { return std::exchange(*to, *to + value); }
inline unsigned __ballot_sync(unsigned mask, bool holds) {
  return __reduce_add_sync(mask, unsigned(holds) << simulator::current % 32);
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

namespace simulator {

// As sm80/half_mma.cuh describes it.
template <class Element>
void half_mma(float* sum, const uint32_t* top, const uint32_t* bottom, const uint32_t* b) {
  static float given[kMostThreads][3][4];
  const int me = current, warp = me / 32 * 32;
  const uint32_t* parts[] = {top, bottom, b};
  for (int i = 0; i < 12; ++i)
    given[me][i / 4][i % 4] = reinterpret_cast<const Element*>(parts[i / 4])[i % 4];
  __syncwarp();
  for (int i = 0; i < 4; ++i)
    for (int k = 0; k < 16; ++k)
      sum[i] += given[me / 4 * 4 + k / 4][i / 2][k % 4] *
                given[warp + (me % 4 * 2 + i % 2) * 4 + k / 4][2][k % 4];
  __syncwarp();
}

}  // namespace simulator

inline void __assertfail(const char* message, const char*, unsigned, const char*, size_t) {
  simulator::failure = std::string("IndexError: ") + message;
  simulator::stop_at(simulator::State::kDone);
}
inline void __trap() {
  simulator::failure = "RuntimeError: the kernel stopped itself";
  simulator::stop_at(simulator::State::kDone);
}

namespace byoc {

struct Argument {
  char* data;
  int64_t bytes;
  const int64_t* shape;
};

struct Device {
  int index = 0, capability = 90, sm_count = 132, shared_bytes = 227 << 10;
};

// Each argument is copied in, and back when the call ends.
class Call {
 public:
  explicit Call(const Argument* arguments) : arguments_(arguments) {}
  ~Call() {
    for (const Copy& copy : copies_) {
      const Argument& given = arguments_[copy.argument];
      if (memcmp(given.data, copy.data, given.bytes)) memcpy(given.data, copy.data, given.bytes);
      munmap(copy.mapping, copy.mapped_bytes);
    }
  }
  [[noreturn]] void fail(const char* kind, const std::string& why) const {
    throw std::runtime_error(kind + (": " + why));
  }
  void expect_arguments(int, bool = false) const {}
  Device device() const { return {}; }
  int64_t dim(int argument, int axis) const { return arguments_[argument].shape[axis]; }

  void* data(int argument) {
    constexpr int64_t kGuard = 1 << 16;
    const Argument& given = arguments_[argument];
    const int64_t room = (given.bytes + kGuard) / kGuard * kGuard;
    auto* mapping = static_cast<char*>(
        mmap(nullptr, room + 2 * kGuard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(mapping + kGuard, room, PROT_READ | PROT_WRITE);
    memset(mapping + kGuard, 0xff, room);
    char* data = mapping + kGuard + room - (given.bytes + 15) / 16 * 16;
    memcpy(data, given.data, given.bytes);
    copies_.push_back({argument, data, mapping, room + 2 * kGuard});
    return data;
  }

 private:
  struct Copy {
    int argument;
    char *data, *mapping;
    int64_t mapped_bytes;
  };
  const Argument* arguments_;
  std::vector<Copy> copies_;
};

class PlainKernel {
 public:
  PlainKernel(simulator::Entry entry, const char* /*arch*/, unsigned /*shared_bytes*/ = 0)
      : entry_(entry) {}

  void launch(const Call& call, unsigned blocks, unsigned threads_x, unsigned threads_y,
              void** arguments) {
    if (!blocks || threads_x * threads_y - 1 >= simulator::kMostThreads)
      call.fail("RuntimeError", "the grid is not valid");
    gridDim = {blocks, 1, 1}, blockDim = {threads_x, threads_y, 1};
    simulator::kernel = [&] { entry_.call(arguments); };
    for (blockIdx = {}; blockIdx.x < blocks; ++blockIdx.x) simulator::run_block(threads_x * threads_y);
  }

 private:
  simulator::Entry entry_;
};

}  // namespace byoc

#define BYOC_REGION(name)                                               \
  static void run_region(byoc::Call& call);                             \
  extern "C" __attribute__((visibility("default"))) const char* name(   \
      const byoc::Argument* arguments) {                                \
    static std::string message;                                         \
    try {                                                               \
      byoc::Call call(arguments);                                       \
      run_region(call);                                                 \
      return nullptr;                                                   \
    } catch (const std::exception& error) {                             \
      return (message = error.what()).c_str();                          \
    }                                                                   \
  }                                                                     \
  static void run_region(byoc::Call& call)
