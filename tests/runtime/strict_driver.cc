// Stands in for libcuda.so.1 with two Hopper cards. It runs nothing, and refuses each call that
// breaks a rule of cuda.h or goes to the wrong card.
#include <cuda.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

struct CUctx_st {};
struct CUfunc_st {
  CUcontext context;
  int shared_bytes;
};

namespace {

constexpr int kSms = 132, kSharedBytes = 227 << 10;
CUctx_st cards[2];
std::atomic<int> loads, launches;
thread_local std::vector<CUcontext> contexts;
thread_local const char* broken_rule;

CUcontext current() { return contexts.empty() ? nullptr : contexts.back(); }

#define REQUIRE(rule) \
  if (!(rule)) return broken_rule = #rule, CUDA_ERROR_INVALID_VALUE
#define GIVE(out, value) return *out = value, CUDA_SUCCESS

CUresult check_map(CUtensorMap* map, CUtensorMapDataType type, unsigned rank, void* data,
                   const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* steps,
                   unsigned box_width, CUtensorMapSwizzle swizzle) {
  const int bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT8    ? 1
                    : type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2
                                                             : 4;
  REQUIRE(current() && uintptr_t(map) % 64 == 0 && data && uintptr_t(data) % 16 == 0);
  for (unsigned i = 0; i < rank; ++i) {
    REQUIRE(sizes[i] > 0 && sizes[i] <= 1ull << 32);
    REQUIRE(steps[i] > 0 && steps[i] <= 8);
    REQUIRE(i == 0 || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40));
  }
  REQUIRE(box_width > 0 && box_width <= 256 && box_width * bytes % 16 == 0);
  REQUIRE(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || box_width * bytes <= 16u << swizzle);
  return CUDA_SUCCESS;
}

unsigned cluster_of(const CUlaunchConfig* config) {
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const CUlaunchAttribute& attribute = config->attrs[i];
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) return attribute.value.clusterDim.x;
  }
  return 1;
}

CUresult check_grid(const CUlaunchConfig* config, CUfunction function) {
  REQUIRE(function->context == current());
  REQUIRE(config->gridDimX > 0 && config->gridDimX < 1u << 31);
  REQUIRE(config->blockDimX * config->blockDimY - 1 < 1024);
  REQUIRE(config->sharedMemBytes <= unsigned(function->shared_bytes));
  REQUIRE(cluster_of(config) <= 8 && config->gridDimX % cluster_of(config) == 0);
  return CUDA_SUCCESS;
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int modules_loaded() { return loads; }
EXPORT int kernels_launched() { return launches; }
EXPORT int contexts_pushed() { return contexts.size(); }

EXPORT CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
EXPORT CUresult cuGetErrorString(CUresult, const char** text) { GIVE(text, broken_rule); }
EXPORT CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode*) { return CUDA_SUCCESS; }
EXPORT CUresult cuCtxGetCurrent(CUcontext* context) { GIVE(context, current()); }
EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice card) {
  GIVE(context, cards + card);
}

EXPORT CUresult cuDeviceGet(CUdevice* card, int index) {
  REQUIRE(index < 2);
  GIVE(card, index);
}

EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) GIVE(value, 9);
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) GIVE(value, 0);
  if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) GIVE(value, kSms);
  if (which == CU_DEVICE_ATTRIBUTE_MAX_PITCH) GIVE(value, INT32_MAX);
  REQUIRE(which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  GIVE(value, kSharedBytes);
}

EXPORT CUresult cuCtxPushCurrent(CUcontext context) {
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxPopCurrent(CUcontext* context) {
  *context = current();
  contexts.pop_back();
  return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleLoadData(CUmodule* module, const void*) {
  REQUIRE(current());
  ++loads;
  // Long enough for other threads to arrive.
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  GIVE(module, reinterpret_cast<CUmodule>(current()));
}

EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  GIVE(function, (new CUfunc_st{reinterpret_cast<CUcontext>(module), 48 << 10}));
}

EXPORT CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  GIVE(value, which == CU_FUNC_ATTRIBUTE_PTX_VERSION ? 90 : 0);
}

EXPORT CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int bytes) {
  if (which == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) return CUDA_SUCCESS;
  if (which == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
    REQUIRE(bytes >= -1 && bytes <= 100);
    return CUDA_SUCCESS;
  }
  REQUIRE(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  REQUIRE(bytes >= 0 && bytes <= kSharedBytes);
  GIVE(&function->shared_bytes, bytes);
}

EXPORT CUresult cuOccupancyMaxActiveClusters(int* count, CUfunction function,
                                             const CUlaunchConfig* config) {
  *count = kSms / cluster_of(config);
  return check_grid(config, function);
}

EXPORT CUresult cuOccupancyMaxPotentialClusterSize(int* size, CUfunction, const CUlaunchConfig*) {
  GIVE(size, 8);
}

EXPORT CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**,
                                 void**) {
  ++launches;
  return check_grid(config, function);
}

EXPORT CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char, size_t, CUstream) {
  REQUIRE(current() && to);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                       void* data, const cuuint64_t* sizes,
                                       const cuuint64_t* strides, const cuuint32_t* box,
                                       const cuuint32_t* steps, CUtensorMapInterleave,
                                       CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                       CUtensorMapFloatOOBfill) {
  for (unsigned i = 0; i < rank; ++i) REQUIRE(box[i] > 0 && box[i] <= 256);
  return check_map(map, type, rank, data, sizes, strides, steps, box[0], swizzle);
}

EXPORT CUresult cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank,
                                        void* data, const cuuint64_t* sizes,
                                        const cuuint64_t* strides, const int* lower,
                                        const int* upper, cuuint32_t channels, cuuint32_t pixels,
                                        const cuuint32_t* steps, CUtensorMapInterleave,
                                        CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                        CUtensorMapFloatOOBfill) {
  REQUIRE((rank == 4 || rank == 5) && pixels > 0 && pixels <= 1024);
  const int limit = rank == 4 ? 128 : 16;
  for (unsigned i = 0; i < rank - 2; ++i) {
    REQUIRE(lower[i] >= -limit && lower[i] < limit && upper[i] >= -limit && upper[i] < limit);
    REQUIRE(int64_t(sizes[1 + i]) + upper[i] > lower[i]);
  }
  return check_map(map, type, rank, data, sizes, strides, steps, channels, swizzle);
}
