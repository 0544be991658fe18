// Stands in for both libcuda.so.1 and libnccl.so.2. A stream is a thread, device memory is the
// host's, and ranks trade files. As in NCCL, nothing checks that their sizes agree, and a
// collective that is aborted ends with what it has. Sums are of float32.
#include <cuda.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <deque>
#include <fstream>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "kernel_arguments.h"

using Task = std::function<void()>;
using Command = std::function<void(CUstream)>;

static void until(const std::function<bool()>& ready) {
  while (!ready()) usleep(500);
}

struct CUuserObject_st {
  void* data;
  CUhostFn destroy;
  ~CUuserObject_st() { destroy(data); }
};

struct CUgraph_st {
  cuuint64_t id;
  std::vector<Command> commands;
  std::vector<std::shared_ptr<CUuserObject_st>> objects;
  std::vector<CUstream> streams;
};

struct CUstream_st {
  std::mutex mutex;
  std::deque<Task> tasks;
  std::atomic<int64_t> pushed = 0, finished = 0;
  CUgraph capture = nullptr;

  void push(Task task) {
    std::lock_guard lock(mutex);
    tasks.push_back(std::move(task));
    if (pushed++ == finished) std::thread([this] { drain(); }).detach();
  }

  void drain() {
    for (std::unique_lock lock(mutex); !tasks.empty(); ++finished) {
      const Task task = std::move(tasks.front());
      tasks.pop_front();
      lock.unlock();
      task();
      lock.lock();
    }
  }
};

struct CUevent_st {
  CUstream stream = nullptr;
  int64_t position = 0;
  CUgraph capture = nullptr;

  bool is_done() const { return !stream || stream->finished >= position; }
};

struct CUfunc_st {
  std::string name;
};

struct Comm {
  std::string prefix;
  int rank, count;
  std::map<std::string, int> turns;
  std::atomic<bool> aborted = false;

  std::string next(const std::string& lane) {
    return prefix + lane + "." + std::to_string(turns[lane]++) + ".";
  }

  void write(const std::string& stem, const void* data, size_t bytes) {
    const std::string path = stem + std::to_string(rank);
    std::ofstream(path + "~").write(static_cast<const char*>(data), bytes);
    rename((path + "~").c_str(), path.c_str());
  }

  std::string read(const std::string& stem, int peer, size_t bytes) {
    const std::string path = stem + std::to_string(peer);
    until([&] { return aborted || access(path.c_str(), F_OK) == 0; });
    std::ifstream file(path);
    std::string found(std::istreambuf_iterator<char>(file), {});
    found.resize(bytes);
    return found;
  }
};

namespace {

CUstream resolve(CUstream stream) {
  static CUstream const legacy = new CUstream_st;
  return stream ? stream : legacy;
}

CUresult issue(CUstream stream, Command command) {
  stream = resolve(stream);
  stream->capture ? stream->capture->commands.push_back(command) : command(stream);
  return CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, Task task) {
  return issue(stream, [task](CUstream on) { on->push(task); });
}

void join(CUstream stream, CUgraph graph) {
  stream->capture = graph;
  graph->streams.push_back(stream);
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))
#define GIVE(out, value) return *out = value, CUDA_SUCCESS
#define IGNORED(name, ...) \
  EXPORT CUresult name(__VA_ARGS__) { return CUDA_SUCCESS; }

IGNORED(cuInit, unsigned)
IGNORED(cuThreadExchangeStreamCaptureMode, CUstreamCaptureMode*)
IGNORED(cuDeviceGet, CUdevice*, int)
IGNORED(cuCtxGetStreamPriorityRange, int*, int*)
IGNORED(cuStreamDestroy, CUstream)
IGNORED(cuEventDestroy, CUevent)
IGNORED(cuMemPoolCreate, CUmemoryPool*, const CUmemPoolProps*)
IGNORED(cuMemPoolSetAttribute, CUmemoryPool, CUmemPool_attribute, void*)
IGNORED(cuMemPoolDestroy, CUmemoryPool)
IGNORED(cuMemFree, CUdeviceptr)
IGNORED(cuMemFreeAsync, CUdeviceptr, CUstream)
IGNORED(cuMemFreeHost, void*)
IGNORED(cuModuleLoadData, CUmodule*, const void*)
IGNORED(cuModuleEnumerateFunctions, CUfunction*, unsigned, CUmodule)

EXPORT CUresult cuDeviceGetCount(int* count) { GIVE(count, 1); }
EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute, CUdevice) { GIVE(value, 0); }
EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { GIVE(context, nullptr); }
EXPORT CUresult cuCtxGetCurrent(CUcontext* context) { GIVE(context, nullptr); }
EXPORT CUresult cuModuleGetFunctionCount(unsigned* count, CUmodule) { GIVE(count, 0); }
EXPORT CUresult cuMemAlloc(CUdeviceptr* to, size_t bytes) { GIVE(to, CUdeviceptr(malloc(bytes))); }
EXPORT CUresult cuMemAllocFromPoolAsync(CUdeviceptr* to, size_t bytes, CUmemoryPool, CUstream) {
  return cuMemAlloc(to, bytes);
}
EXPORT CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice) { GIVE(uuid, CUuuid{}); }
EXPORT CUresult cuMemHostAlloc(void** to, size_t bytes, unsigned) { GIVE(to, malloc(bytes)); }
EXPORT CUresult cuEventCreate(CUevent* event, unsigned) { GIVE(event, new CUevent_st); }
EXPORT CUresult cuStreamCreate(CUstream* stream, unsigned) { GIVE(stream, new CUstream_st); }
EXPORT CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned, int) {
  GIVE(stream, new CUstream_st);
}

EXPORT CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
  return enqueue(stream, [=] { std::memcpy(reinterpret_cast<void*>(to), from, bytes); });
}

EXPORT CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return enqueue(stream, [=] { std::memcpy(to, reinterpret_cast<void*>(from), bytes); });
}

EXPORT CUresult cuStreamSynchronize(CUstream stream) {
  const CUevent_st end{resolve(stream), resolve(stream)->pushed};
  until([&] { return end.is_done(); });
  return CUDA_SUCCESS;
}

EXPORT CUresult cuEventRecordWithFlags(CUevent event, CUstream stream, unsigned external) {
  if (resolve(stream)->capture && !external) GIVE(&event->capture, stream->capture);
  return issue(stream, [event](CUstream on) { *event = {on, on->pushed}; });
}

EXPORT CUresult cuEventRecord(CUevent event, CUstream stream) {
  return cuEventRecordWithFlags(event, stream, 0);
}

EXPORT CUresult cuEventQuery(CUevent event) {
  return event->is_done() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

EXPORT CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  if (event->capture) return join(stream, event->capture), CUDA_SUCCESS;
  return issue(stream, [event](CUstream on) {
    on->push([recorded = *event] { until([&] { return recorded.is_done(); }); });
  });
}

EXPORT CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  static cuuint64_t captures;
  join(stream, new CUgraph_st{++captures});
  return CUDA_SUCCESS;
}

EXPORT CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  *graph = stream->capture;
  for (CUstream joined : (*graph)->streams) joined->capture = nullptr;
  return CUDA_SUCCESS;
}

EXPORT CUresult capture_info(CUstream, CUstreamCaptureStatus*, cuuint64_t*,
                             CUgraph*) asm("cuStreamGetCaptureInfo_v2");
CUresult capture_info(CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id,
                      CUgraph* graph) {
  if (!(*graph = resolve(stream)->capture)) GIVE(status, CU_STREAM_CAPTURE_STATUS_NONE);
  *id = (*graph)->id;
  GIVE(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

EXPORT CUresult cuGraphInstantiateWithFlags(CUgraphExec* out, CUgraph graph, unsigned long long) {
  GIVE(out, reinterpret_cast<CUgraphExec>(new CUgraph_st(*graph)));
}

EXPORT CUresult cuGraphDestroy(CUgraph graph) { return delete graph, CUDA_SUCCESS; }
EXPORT CUresult cuGraphExecDestroy(CUgraphExec graph) {
  return cuGraphDestroy(reinterpret_cast<CUgraph>(graph));
}

EXPORT CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  const CUgraph graph = reinterpret_cast<CUgraph>(executable);
  for (const Command& command : graph->commands) issue(stream, command);
  return enqueue(stream, [kept = graph->objects] {});
}

EXPORT CUresult cuUserObjectCreate(CUuserObject* object, void* data, CUhostFn destroy, unsigned,
                                   unsigned) {
  GIVE(object, (new CUuserObject_st{data, destroy}));
}

EXPORT CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned, unsigned) {
  graph->objects.emplace_back(object);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  GIVE(function, new CUfunc_st{name});
}

// The two kernels of kernels.cu that every channel launches.
EXPORT CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned,
                               unsigned, unsigned, unsigned, CUstream stream, void** arguments,
                               void**) {
  using namespace byoc::ccl;
  if (function->name == "pass_gate") {
    return enqueue(stream, [gate = *static_cast<volatile Gate**>(arguments[0])] {
      until([&] { return gate->opened > gate->passed; });
      gate->passed = gate->passed + 1;
    });
  }
  if (function->name != "announce") return CUDA_ERROR_NOT_SUPPORTED;
  return enqueue(stream, [job = *static_cast<Announcement*>(arguments[0])] {
    until([&] { return !*job.mailbox; });
    *job.mailbox = job.number;
  });
}

struct UniqueId {
  char bytes[128];
};

EXPORT const char* ncclGetErrorString(int) { return "not simulated"; }
EXPORT const char* ncclGetLastError(Comm*) { return ""; }
EXPORT int ncclCommGetAsyncError(Comm*, int* status) { return *status = 0; }
EXPORT int ncclCommAbort(Comm* comm) { return comm->aborted = true, 0; }
EXPORT int ncclCommDestroy(Comm*) { return 0; }
EXPORT int ncclGroupStart() { return 0; }
EXPORT int ncclGroupEnd() { return 0; }
EXPORT int ncclBroadcast() { return 1; }
EXPORT int ncclReduce() { return 1; }
EXPORT int ncclReduceScatter() { return 1; }

EXPORT int ncclGetUniqueId(UniqueId* id) {
  static int made;
  *id = {};
  snprintf(id->bytes, sizeof id->bytes, "%d.%d", getpid(), made++);
  return 0;
}

EXPORT int ncclCommInitRank(Comm** comm, int count, UniqueId id, int rank) {
  *comm = new Comm{getenv("RESULTS_FOLDER") + ("/" + std::string(id.bytes)), rank, count};
  return 0;
}

EXPORT int ncclAllGather(const void* send, char* recv, size_t bytes, int, Comm* comm,
                         CUstream stream) {
  return enqueue(stream, [=] {
    const std::string stem = comm->next("all");
    comm->write(stem, send, bytes);
    for (int peer = 0; peer < comm->count; ++peer) {
      comm->read(stem, peer, bytes).copy(recv + peer * bytes, bytes);
    }
  });
}

EXPORT int ncclAllReduce(const float* send, float* recv, size_t count, int, int, Comm* comm,
                         CUstream stream) {
  return enqueue(stream, [=] {
    const std::string stem = comm->next("all");
    comm->write(stem, send, 4 * count);
    std::fill_n(recv, count, 0);
    for (int peer = 0; peer < comm->count; ++peer) {
      const std::string theirs = comm->read(stem, peer, 4 * count);
      const auto* values = reinterpret_cast<const float*>(theirs.data());
      std::transform(recv, recv + count, values, recv, std::plus());
    }
  });
}

EXPORT int ncclSend(const void* send, size_t bytes, int, int peer, Comm* comm, CUstream stream) {
  return enqueue(stream,
                 [=] { comm->write(comm->next("to" + std::to_string(peer)), send, bytes); });
}

EXPORT int ncclRecv(char* recv, size_t bytes, int, int peer, Comm* comm, CUstream stream) {
  return enqueue(stream, [=] {
    const int turn = comm->turns["from" + std::to_string(peer)]++;
    const std::string lane = "to" + std::to_string(comm->rank) + "." + std::to_string(turn) + ".";
    comm->read(comm->prefix + lane, peer, bytes).copy(recv, bytes);
  });
}

// Keeps the default stream busy, so that the host gets ahead of it.
EXPORT void stall() {
  enqueue(nullptr, [] { usleep(200'000); });
}
