// The library's functions for Python. Pointers, streams and events cross as integers.
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>

#include <map>

#include "communicator.h"
#include "shortcut.h"

namespace {

using namespace byoc::ccl;
using byoc::Device;
using byoc::DeviceScope;
using tvm::ffi::AnyView;
using tvm::ffi::Array;
using tvm::ffi::Bytes;
using tvm::ffi::String;

static_assert(sizeof(Op) == 48, "device.py packs this layout");

struct Engine {
  NcclCommunicator communicator;
  Shortcuts shortcuts;
  std::atomic<bool> has_link = false;
  Link link;
};

template <class Pointer>
Pointer as(int64_t address) {
  return reinterpret_cast<Pointer>(address);
}

NcclCommunicator& communicator(int64_t engine) { return as<Engine*>(engine)->communicator; }
std::vector<Op> unpack(const Bytes& ops) { return from_bytes<Op>(ops); }

std::atomic<Engine*> default_engine = nullptr;
std::mutex names_mutex;
std::map<std::string, Engine*, std::less<>> named_engines;

Engine* known_engine(const char* name) {
  if (!name) return default_engine;
  std::lock_guard lock(names_mutex);
  const auto found = named_engines.find(name);
  return found == named_engines.end() ? nullptr : found->second;
}

Engine& engine_of(const char* name, int device) {
  Engine* engine = known_engine(name);
  if (engine && engine->communicator.device().index == device) return *engine;
  engine = as<Engine*>(call_global("byoc.runtime.connect", device, name));
  if (!name) return *(default_engine = engine);
  std::lock_guard lock(names_mutex);
  return *(named_engines[name] = engine);
}

Communicator& connect_named(const char* name, int device) {
  return engine_of(name, device).communicator;
}

Communicator& connect_default(int device) { return connect_named(nullptr, device); }

Link settled_link(const char* name, int device, const Op& next, CUstream stream) {
  Engine& engine = engine_of(name, device);
  if (!engine.has_link) {
    // Ranks that are not all here hear how they differ, instead of waiting for a measurement.
    engine.communicator.compare_if_new(&next, 1);
    call_global("byoc.runtime.settle_link", int64_t(stream), name);
  }
  return engine.link;
}

int64_t table(int64_t abi_version) {
  static const Runtime runtime{connect_default, connect_named, settled_link};
  if (abi_version < 1 || abi_version > kAbiVersion) {
    throw byoc::Error{"CollectiveError",
                      "this library was built by another version of tvm-byoc; build it again"};
  }
  return int64_t(&runtime);
}

void forget_channels() {
  default_engine = nullptr;
  std::lock_guard lock(names_mutex);
  named_engines.clear();
}

void set_link(int64_t engine, double latency, double bandwidth) {
  as<Engine*>(engine)->link = {latency, bandwidth};
  as<Engine*>(engine)->has_link = true;
}

Bytes card_identity(int64_t engine) {
  CUdevice card;
  CUuuid uuid;
  BYOC_CUDA(cuDeviceGet, &card, communicator(engine).device().index);
  BYOC_CUDA(cuDeviceGetUuid, &uuid, card);
  return Bytes(uuid.bytes, sizeof uuid.bytes);
}

void load_nccl(String path) { nccl::load(path); }

Bytes unique_id() {
  nccl::UniqueId id;
  BYOC_NCCL(GetUniqueId, &id);
  return Bytes(id.bytes, sizeof id.bytes);
}

int64_t device_count() {
  int count;
  BYOC_CUDA(cuInit, 0);
  BYOC_CUDA(cuDeviceGetCount, &count);
  return count;
}

int64_t connect_engine(int device, int rank, int count, Bytes id, double timeout, int queue_depth,
                       int streams, int events, int64_t staging_bytes) {
  Settings settings{Seconds(timeout), queue_depth, streams, events, staging_bytes};
  auto unique = from_bytes<nccl::UniqueId>(id).at(0);
  return int64_t(new Engine{{Device::get(device), rank, count, unique, settings}, {}});
}

void close_engine(int64_t engine) { communicator(engine).close(); }

// TVM-FFI makes the current stream of a PyTorch argument its own for the length of a call.
int64_t current_stream(int device, AnyView /*tensor*/) {
  return int64_t(TVMFFIEnvGetStream(kDLCUDA, device));
}

struct Buffers {
  const DLTensor *send, *recv;

  // `true` for `recv` means the same tensor as `send`, which saves converting it twice.
  Buffers(AnyView send_view, AnyView recv_view)
      : send(tensor(send_view)),
        recv(recv_view.type_index() == kTVMFFIBool ? send : tensor(recv_view)) {}

  static const DLTensor* tensor(AnyView view) {
    if (view == nullptr) return nullptr;
    if (auto tensor = view.as<tvm::ffi::TensorObj>()) return tensor;
    throw byoc::Error{"TypeError", "a buffer is not a tensor"};
  }
};

void remember(int64_t engine, int64_t call, AnyView send, AnyView recv, Bytes op) {
  Buffers buffers(send, recv);
  as<Engine*>(engine)->shortcuts.add(Shortcuts::key(call, buffers.send, buffers.recv),
                                     unpack(op).at(0));
}

// Launches a remembered call on the current stream. Returns its ticket, or -1 for a new call.
int64_t repeat(int64_t engine, int64_t call, AnyView send, AnyView recv) {
  Buffers buffers(send, recv);
  Op op;
  if (!as<Engine*>(engine)->shortcuts.find(Shortcuts::key(call, buffers.send, buffers.recv), op))
    return -1;
  op.send = address_of(buffers.send);
  op.recv = address_of(buffers.recv);
  NcclCommunicator& self = communicator(engine);
  return self.submit_group(&op, 1, as<CUstream>(current_stream(self.device().index, nullptr)));
}

void agree(int64_t engine, Bytes packed) {
  auto ops = unpack(packed);
  communicator(engine).compare_if_new(ops.data(), ops.size());
}

int64_t submit_group(int64_t engine, Bytes packed, int64_t stream) {
  auto ops = unpack(packed);
  return communicator(engine).submit_group(ops.data(), ops.size(), as<CUstream>(stream));
}

int64_t submit_graph(int64_t engine, int64_t graph, int64_t stream) {
  return communicator(engine).submit_graph(as<CUgraphExec>(graph), as<CUstream>(stream));
}

int64_t submit_nothing(int64_t engine, int64_t stream) {
  return communicator(engine).submit_nothing(as<CUstream>(stream));
}

bool wait_for(int64_t engine, int64_t ticket, double seconds) {
  return communicator(engine).wait(ticket, Seconds(seconds));
}

Array<Bytes> exchange(int64_t engine, Array<Bytes> messages) {
  std::vector<std::string> out;
  for (const Bytes& message : messages) out.push_back(message);
  Array<Bytes> in;
  for (const std::string& reply : communicator(engine).exchange(out)) in.push_back(Bytes(reply));
  return in;
}

int64_t side_stream(int64_t engine) { return int64_t(communicator(engine).side_stream()); }
int64_t capture_stream(int64_t engine) { return int64_t(communicator(engine).capture_stream()); }

int64_t mark(int64_t engine, int64_t stream) {
  return int64_t(communicator(engine).mark(as<CUstream>(stream)));
}

void await_mark(int64_t engine, int64_t stream, int64_t event) {
  communicator(engine).await(as<CUstream>(stream), as<CUevent>(event));
}

int64_t allocate(int64_t engine, int64_t bytes, int64_t stream) {
  return int64_t(communicator(engine).allocate(bytes, as<CUstream>(stream)));
}

void release(int64_t engine, int64_t memory, int64_t stream) {
  communicator(engine).release(as<void*>(memory), as<CUstream>(stream));
}

bool is_capturing(int64_t engine, int64_t stream) {
  DeviceScope scope(communicator(engine).device());
  return Capture::of(as<CUstream>(stream)).has_value();
}

void begin_capture(int64_t engine) { communicator(engine).begin_capture(); }
int64_t end_capture(int64_t engine) { return int64_t(communicator(engine).end_capture()); }

void destroy_graph(int64_t engine, int64_t graph) {
  communicator(engine).destroy_graph(as<CUgraphExec>(graph));
}

void copy(int64_t engine, int64_t to, int64_t from, int64_t bytes, int64_t stream) {
  DeviceScope scope(communicator(engine).device());
  copy_on_device(as<void*>(to), as<void*>(from), bytes, as<CUstream>(stream));
}

int64_t upload(int64_t engine, Bytes data) {
  const Device& device = communicator(engine).device();
  // A thread and a stream of its own keep the copy out of any graph that is being captured.
  return in_background(device,
                       [&] {
                         CUdeviceptr memory;
                         CUstream stream;
                         BYOC_CUDA(cuMemAlloc, &memory, data.size());
                         BYOC_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
                         BYOC_CUDA(cuMemcpyHtoDAsync, memory, data.data(), data.size(), stream);
                         BYOC_CUDA(cuStreamSynchronize, stream);
                         BYOC_CUDA(cuStreamDestroy, stream);
                         return memory;
                       })
      .get();
}

void free_upload(int64_t engine, int64_t memory) {
  DeviceScope scope(communicator(engine).device());
  byoc::RelaxedCapture relaxed;
  BYOC_CUDA(cuMemFree, memory);
}

Kernels& kernels(int64_t engine) { return Kernels::on(communicator(engine).device()); }

void load_kernels(int64_t engine) {
  DeviceScope scope(communicator(engine).device());
  kernels(engine);
}

void move_rows(int64_t engine, int64_t to, int64_t from, int64_t index, int64_t rows,
               int64_t row_bytes, bool scatter, int64_t stream) {
  DeviceScope scope(communicator(engine).device());
  kernels(engine).move_rows(
      {as<void*>(to), as<void*>(from), as<int64_t*>(index), rows, row_bytes, scatter},
      as<CUstream>(stream));
}

// `table` holds the targets, the offsets and the sources, end to end.
void reduce_rows(int64_t engine, int64_t to, int64_t from, int64_t table, int64_t rows,
                 int64_t row_bytes, DLDataType dtype, int reduction, int64_t stream) {
  DeviceScope scope(communicator(engine).device());
  const int64_t* targets = as<int64_t*>(table);
  kernels(engine).reduce_rows({as<void*>(to), as<void*>(from), targets, targets + rows,
                               targets + 2 * rows + 1, rows, row_bytes, Combine(reduction)},
                              dtype, as<CUstream>(stream));
}

template <auto function>
struct Translated;

template <class Result, class... Arguments, Result (*function)(Arguments...)>
struct Translated<function> {
  static Result call(Arguments... arguments) {
    try {
      return function(std::move(arguments)...);
    } catch (const byoc::Error& error) {
      throw tvm::ffi::Error(error.kind, error.message, "");
    }
  }
};

}  // namespace

#define BYOC_EXPORT(name) TVM_FFI_DLL_EXPORT_TYPED_FUNC(name, Translated<&name>::call)
BYOC_EXPORT(table)
BYOC_EXPORT(forget_channels)
BYOC_EXPORT(set_link)
BYOC_EXPORT(card_identity)
BYOC_EXPORT(load_nccl)
BYOC_EXPORT(unique_id)
BYOC_EXPORT(device_count)
BYOC_EXPORT(connect_engine)
BYOC_EXPORT(close_engine)
BYOC_EXPORT(current_stream)
BYOC_EXPORT(remember)
BYOC_EXPORT(repeat)
BYOC_EXPORT(agree)
BYOC_EXPORT(submit_group)
BYOC_EXPORT(submit_graph)
BYOC_EXPORT(submit_nothing)
BYOC_EXPORT(wait_for)
BYOC_EXPORT(exchange)
BYOC_EXPORT(side_stream)
BYOC_EXPORT(capture_stream)
BYOC_EXPORT(mark)
BYOC_EXPORT(await_mark)
BYOC_EXPORT(allocate)
BYOC_EXPORT(release)
BYOC_EXPORT(is_capturing)
BYOC_EXPORT(begin_capture)
BYOC_EXPORT(end_capture)
BYOC_EXPORT(destroy_graph)
BYOC_EXPORT(copy)
BYOC_EXPORT(upload)
BYOC_EXPORT(free_upload)
BYOC_EXPORT(load_kernels)
BYOC_EXPORT(move_rows)
BYOC_EXPORT(reduce_rows)
