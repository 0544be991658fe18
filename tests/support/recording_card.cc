// Stands in for libcuda.so.1 and libcudart.so.13. It runs nothing, and prints a line of JSON for
// each launch, allocation and wait. It reads real fatbins, picks their code as the driver does, and
// holds callers to the rules of stream capture.
//
// $CARDS lists the cards' capabilities, and $CARD_BYTES limits their memory.
#include <cuda.h>
#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <vector>

struct CUctx_st {};
struct CUmod_st {
  const char* elf;
  int arch;
};
struct CUfunc_st {
  std::string name;
  int arch;
  std::map<int, int> parameter_bytes;
};
struct CUuserObject_st {
  void* data;
  CUhostFn destroy;
};
struct CUgraph_st {
  unsigned long long id;
  int references;
  std::vector<CUuserObject> objects;
};
struct CUstream_st {
  unsigned long long id;
  CUgraph capture;
  CUstreamCaptureMode mode;
};

namespace {

std::recursive_mutex mutex;
CUctx_st contexts[8];
CUstream_st streams[64];
unsigned long long last_id;
int strict_captures;
uint64_t next_address = uint64_t{1} << 44, used_bytes;  // far from the host's
std::map<uint64_t, size_t> allocations;
thread_local std::vector<CUcontext> stack;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
thread_local const char* broken_rule = "none";

#define EXPORT extern "C" __attribute__((visibility("default"))) CUresult
#define LOCKED std::lock_guard<std::recursive_mutex> lock(mutex)
#define REQUIRE(rule) \
  if (!(rule)) return broken_rule = #rule, CUDA_ERROR_INVALID_VALUE
#define GIVE(out, value) return *out = value, CUDA_SUCCESS

std::vector<int> cards() {
  std::vector<int> found;
  std::istringstream text(getenv("CARDS"));
  for (int capability; text >> capability;) found.push_back(capability);
  return found;
}

int current_card() { return stack.empty() ? 0 : stack.back() - contexts; }
bool spares_captures() {
  return !strict_captures || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED;
}
bool is_default(CUstream stream) { return uintptr_t(stream) <= 2; }
bool is_alive(CUstream stream) { return is_default(stream) || stream->id; }

// The id of its capture, if it is in one.
unsigned long long id_of(CUstream stream) {
  return is_default(stream) ? uintptr_t(stream)
         : stream->capture  ? stream->capture->id
                            : stream->id;
}

template <class... Values>
CUresult record(const char* format, Values... values) {
  LOCKED;
  dprintf(STDOUT_FILENO, (std::string("{") + format + "}\n").c_str(), values...);
  return CUDA_SUCCESS;
}

template <class T>
T read(const char* at) {
  T value;
  memcpy(&value, at, sizeof(T));
  return value;
}

CUresult allocate(uint64_t* address, size_t bytes) {
  LOCKED;
  const char* limit = getenv("CARD_BYTES");
  REQUIRE(!limit || used_bytes + bytes <= strtoull(limit, nullptr, 10));
  allocations[*address = next_address] = bytes;
  next_address += (bytes / 512 + 2) * 512, used_bytes += bytes;
  return record(R"("call": "allocate", "address": %lu, "bytes": %lu)", *address, bytes);
}

CUresult release(uint64_t address) {
  LOCKED;
  REQUIRE(allocations.count(address));
  used_bytes -= allocations.extract(address).mapped();
  return record(R"("call": "free", "address": %lu)", address);
}

CUresult release(CUgraph graph) {
  LOCKED;
  if (--graph->references) return CUDA_SUCCESS;
  for (CUuserObject object : graph->objects) object->destroy(object->data);
  return record(R"("call": "graph ends", "stream": %llu)", graph->id);
}

CUresult encode(CUtensorMap* map, unsigned rank, void* data, const cuuint64_t* sizes,
                const cuuint64_t* strides) {
  *map = {{uintptr_t(data)}};
  std::string numbers = std::to_string(sizes[0]);
  for (unsigned i = 1; i < rank; ++i) {
    numbers += "," + std::to_string(sizes[i]) + "," + std::to_string(strides[i - 1]);
  }
  return record(R"("call": "map", "sizes and strides": [%s])", numbers.c_str());
}

}  // namespace

EXPORT cuInit(unsigned) { return CUDA_SUCCESS; }
EXPORT cuDriverGetVersion(int* version) { GIVE(version, 13000); }
EXPORT cuGetErrorString(CUresult, const char** text) { GIVE(text, broken_rule); }
EXPORT cuGetErrorName(CUresult, const char** text) { GIVE(text, broken_rule); }
EXPORT cuDeviceGetName(char* name, int, CUdevice) { return strcpy(name, "Card"), CUDA_SUCCESS; }
EXPORT cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice card) {
  GIVE(context, contexts + card);
}
EXPORT cuCtxGetCurrent(CUcontext* context) {
  GIVE(context, stack.empty() ? nullptr : stack.back());
}
EXPORT cuCtxGetDevice(CUdevice* card) { GIVE(card, current_card()); }
EXPORT cuCtxPushCurrent(CUcontext context) { return stack.push_back(context), CUDA_SUCCESS; }
EXPORT cuCtxPopCurrent(CUcontext*) { return stack.pop_back(), CUDA_SUCCESS; }
EXPORT cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
EXPORT cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
EXPORT cuEventCreate(CUevent* event, unsigned) { GIVE(event, nullptr); }
EXPORT cuEventRecord(CUevent, CUstream) { return CUDA_SUCCESS; }
EXPORT cuEventSynchronize(CUevent) { return CUDA_SUCCESS; }
EXPORT cuEventDestroy(CUevent) { return CUDA_SUCCESS; }

// As cuda-bindings finds the others.
EXPORT cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                        CUdriverProcAddressQueryResult*) {
  void* const self = dlopen("libcuda.so.1", RTLD_NOW);
  for (const char* suffix : {"WithFlags", "_v2", ""}) {
    if ((*function = dlsym(self, (std::string(name) + suffix).c_str()))) break;
  }
  return CUDA_SUCCESS;
}

EXPORT cuDeviceGet(CUdevice* card, int index) {
  REQUIRE(size_t(index) < cards().size());
  GIVE(card, index);
}

EXPORT cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice card) {
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) GIVE(value, cards()[card] / 10);
  if (which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR) GIVE(value, cards()[card] % 10);
  if (which == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) GIVE(value, 132);
  if (which == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) GIVE(value, 227 << 10);
  GIVE(value, INT32_MAX);
}

// Machine code of the card's major version, or else PTX; that of sm_90a serves Hopper alone.
EXPORT cuModuleLoadData(CUmodule* module, const void* image) {
  const int card = cards()[current_card()];
  const char* at = static_cast<const char*>(image) + 16;
  std::map<int, const char*> elfs;
  std::pair<bool, int> best;
  for (const char* end = at + read<uint64_t>(at - 8); at < end;) {
    const bool is_elf = read<uint16_t>(at) == 2, is_specific = read<uint64_t>(at + 40) >> 20 & 1;
    const int arch = read<uint32_t>(at + 28);
    if (is_elf) elfs[arch] = at + read<uint32_t>(at + 4);
    if (is_specific ? arch == card : arch <= card && (!is_elf || arch / 10 == card / 10)) {
      best = std::max(best, {is_elf, arch});
    }
    at += read<uint32_t>(at + 4) + read<uint64_t>(at + 8);
  }
  if (!best.second) return broken_rule = "no binary", CUDA_ERROR_NO_BINARY_FOR_GPU;
  GIVE(module, (new CUmod_st{elfs[best.second], best.second}));
}

EXPORT cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  const auto file = read<Elf64_Ehdr>(module->elf);
  auto section = [&](int n) { return read<Elf64_Shdr>(module->elf + file.e_shoff + 64 * n); };
  const char* titles = module->elf + section(file.e_shstrndx).sh_offset;
  for (int n = 0; n < file.e_shnum; ++n) {
    if (titles + section(n).sh_name != std::string(".nv.info.") + name) continue;
    *function = new CUfunc_st{name, module->arch};
    const char* at = module->elf + section(n).sh_offset;
    for (const char* end = at + section(n).sh_size; at < end;) {
      if (at[1] == 0x17)  // a parameter
        (*function)->parameter_bytes[read<uint16_t>(at + 8)] = read<uint32_t>(at + 12) >> 18;
      at += 4 + (at[0] == 4 ? read<uint16_t>(at + 2) : 0);
    }
    return CUDA_SUCCESS;
  }
  return broken_rule = "no such kernel", CUDA_ERROR_NOT_FOUND;
}

EXPORT cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction function) {
  GIVE(value, which == CU_FUNC_ATTRIBUTE_PTX_VERSION ? function->arch : 0);
}

EXPORT cuOccupancyMaxActiveClusters(int* count, CUfunction, const CUlaunchConfig*) {
  GIVE(count, 16);
}
EXPORT cuOccupancyMaxPotentialClusterSize(int* size, CUfunction, const CUlaunchConfig*) {
  GIVE(size, 8);
}

EXPORT cuLaunchKernelEx(const CUlaunchConfig* grid, CUfunction function, void** arguments, void**) {
  REQUIRE(!stack.empty() && is_alive(grid->hStream));
  std::string words;
  for (auto [number, bytes] : function->parameter_bytes) {
    for (int at = 0; at < bytes; at += 8) {
      uint64_t word = 0;
      memcpy(&word, static_cast<char*>(arguments[number]) + at, std::min(8, bytes - at));
      words += (words.empty() ? "" : ",") + std::to_string(word);
    }
  }
  unsigned cluster = 1, overlaps = 0;
  for (unsigned i = 0; i < grid->numAttrs; ++i) {
    const CUlaunchAttribute& given = grid->attrs[i];
    if (given.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) cluster = given.value.clusterDim.x;
    overlaps |= given.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  }
  REQUIRE(function->arch >= 90 || (cluster == 1 && !overlaps));
  return record(R"("call": "launch", "kernel": "%s", "arch": %d, "card": %d, "stream": %llu, )"
                R"("grid": [%u, %u, %u, %u, %u, %u, %u], "words": [%s])",
                function->name.c_str(), function->arch, current_card(), id_of(grid->hStream),
                grid->gridDimX, grid->gridDimY, grid->blockDimX, grid->blockDimY,
                grid->sharedMemBytes, cluster, overlaps, words.c_str());
}

EXPORT cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* data,
                              const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t*,
                              const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                              CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  return encode(map, rank, data, sizes, strides);
}

EXPORT cuTensorMapEncodeIm2col(CUtensorMap* map, CUtensorMapDataType, cuuint32_t rank, void* data,
                               const cuuint64_t* sizes, const cuuint64_t* strides, const int*,
                               const int*, cuuint32_t, cuuint32_t, const cuuint32_t*,
                               CUtensorMapInterleave, CUtensorMapSwizzle, CUtensorMapL2promotion,
                               CUtensorMapFloatOOBfill) {
  return encode(map, rank, data, sizes, strides);
}

EXPORT cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream) {
  return allocate(reinterpret_cast<uint64_t*>(address), bytes);
}
EXPORT cuMemFreeAsync(CUdeviceptr address, CUstream) { return release(address); }

EXPORT cuMemsetD8Async(CUdeviceptr to, unsigned char, size_t bytes, CUstream stream) {
  return record(R"("call": "set", "stream": %llu, "words": [%llu, %lu])", id_of(stream), to, bytes);
}

EXPORT cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return record(R"("call": "copy", "stream": %llu, "words": [%llu, %llu, %lu])", id_of(stream), to,
                from, bytes);
}

// A new stream takes the handle of one that was destroyed.
EXPORT cuStreamCreate(CUstream* stream, unsigned) {
  LOCKED;
  for (*stream = streams; (*stream)->id;) ++*stream;
  (*stream)->id = 100 + ++last_id;
  return CUDA_SUCCESS;
}

EXPORT cuStreamDestroy(CUstream stream) {
  LOCKED;
  GIVE(&stream->id, 0);
}

EXPORT cuStreamGetId(CUstream stream, unsigned long long* id) {
  REQUIRE(spares_captures() && is_alive(stream) && (is_default(stream) || !stream->capture));
  GIVE(id, stream == CU_STREAM_PER_THREAD ? gettid() : id_of(stream));
}

EXPORT cuStreamSynchronize(CUstream stream) {
  REQUIRE(spares_captures() && !stack.empty() && (is_default(stream) || !stream->capture));
  return record(R"("call": "wait", "stream": %llu)", id_of(stream));
}

EXPORT cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  return std::swap(*mode, capture_mode), CUDA_SUCCESS;
}

EXPORT cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  LOCKED;
  strict_captures += (stream->mode = mode) == CU_STREAM_CAPTURE_MODE_GLOBAL;
  GIVE(&stream->capture, (new CUgraph_st{1000000 + ++last_id, 1}));
}

EXPORT cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  LOCKED;
  strict_captures -= stream->mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
  return *graph = stream->capture, stream->capture = nullptr, CUDA_SUCCESS;
}

EXPORT cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                                 CUgraph* graph, const CUgraphNode**, size_t*) {
  REQUIRE(!stack.empty() && is_alive(stream));
  if (is_default(stream) || !stream->capture) GIVE(status, CU_STREAM_CAPTURE_STATUS_NONE);
  *graph = stream->capture, *id = stream->capture->id;
  GIVE(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

EXPORT cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn destroy, unsigned count,
                          unsigned flags) {
  REQUIRE(count == 1 && flags == CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  GIVE(object, (new CUuserObject_st{data, destroy}));
}

EXPORT cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned count, unsigned flags) {
  REQUIRE(count == 1 && flags == CU_GRAPH_USER_OBJECT_MOVE);
  return graph->objects.push_back(object), CUDA_SUCCESS;
}

EXPORT cuGraphInstantiate(CUgraphExec* executable, CUgraph graph, unsigned long long) {
  ++graph->references;
  GIVE(executable, reinterpret_cast<CUgraphExec>(graph));
}

EXPORT cuGraphLaunch(CUgraphExec, CUstream) { return CUDA_SUCCESS; }
EXPORT cuGraphDestroy(CUgraph graph) { return release(graph); }
EXPORT cuGraphExecDestroy(CUgraphExec graph) { return release(reinterpret_cast<CUgraph>(graph)); }

// What TVM calls of CUDA's runtime, whose status is 0 for success too.
EXPORT cudaGetDeviceCount(int* count) { GIVE(count, cards().size()); }
EXPORT cudaGetDevice(int* card) { GIVE(card, current_card()); }
EXPORT cudaPeekAtLastError() { return CUDA_SUCCESS; }
EXPORT cudaMemGetInfo(size_t* free, size_t* total) { GIVE(free, *total = size_t{1} << 40); }
EXPORT cudaStreamSynchronize(CUstream stream) { return cuStreamSynchronize(stream); }

EXPORT cudaSetDevice(int card) {
  stack.resize(std::max<size_t>(stack.size(), 1));
  GIVE(&stack.back(), contexts + card);
}

EXPORT cudaMalloc(uint64_t* address, size_t bytes) {
  REQUIRE(spares_captures());
  return allocate(address, bytes);
}

EXPORT cudaFree(uint64_t address) {
  REQUIRE(spares_captures());
  return release(address);
}

EXPORT cudaMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, int, CUstream stream) {
  return cuMemcpyDtoDAsync(to, from, bytes, stream);
}

#define TEXT(name) \
  extern "C" __attribute__((visibility("default"))) const char* name(int) { return broken_rule; }
TEXT(cudaGetErrorName)
TEXT(cudaGetErrorString)

// TVM's library names these too, and no test reaches them.
#define ABSENT(name) \
  EXPORT cuda##name() { abort(); }
// clang-format off
ABSENT(DeviceGetAttribute) ABSENT(EventCreate) ABSENT(EventDestroy) ABSENT(EventElapsedTime)
ABSENT(EventRecord) ABSENT(EventSynchronize) ABSENT(FreeHost) ABSENT(GetDeviceProperties)
ABSENT(GetLastError) ABSENT(GraphDestroy) ABSENT(GraphExecDestroy) ABSENT(GraphInstantiate)
ABSENT(GraphLaunch) ABSENT(MallocHost) ABSENT(MemcpyPeerAsync) ABSENT(StreamBeginCapture)
ABSENT(StreamCreate) ABSENT(StreamCreateWithFlags) ABSENT(StreamDestroy) ABSENT(StreamEndCapture)
ABSENT(StreamWaitEvent)
