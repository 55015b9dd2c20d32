// A libcuda.so.1 for a machine with no GPU, which the real cuda-bindings loads.
//
// Work waits in its stream, and runs as late as CUDA's order allows, so a missing wait shows. A fault lasts, as on a GPU.
// The handle of a destroyed stream is given out again. The legacy stream does not wait for others.
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>

#include "machine.h"

struct Settings {
  Kernel* (*load_kernel)(const char* text, const char* name);
  u64 architecture, capacity, most_blocks, fill;
};

namespace {

enum Status {
  SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, INVALID_PTX = 218, INVALID_HANDLE = 400,
  NOT_READY = 600, NOT_SUPPORTED = 801,
};
constexpr u64 LEGACY_STREAM = 1, PER_THREAD_STREAM = 2, FIRST_STREAM = 0x1000;

struct Stream {
  std::deque<std::function<void()>> work;
  u64 id, done = 0;
};
using Event = std::vector<std::pair<Stream*, u64>>;  // how much work of each stream it stands for

struct Module {
  std::string text;
  bool is_loaded = true;
};
struct Function {
  Module* module;
  Kernel* kernel;
  std::string name;
};
struct Node {  // CUDA_KERNEL_NODE_PARAMS
  Function* function;
  u32 grid[3], block[3], shared_bytes;
  void **arguments, **extra;
};
using Graph = std::vector<std::function<void()>>;

Settings settings;
std::recursive_mutex lock;
std::deque<Stream> streams;
std::map<u64, Stream*> handles;
thread_local std::vector<void*> contexts;
int failure;

Stream* new_stream() { return &streams.emplace_back(Stream{{}, streams.size() + 1}); }

Stream* stream_of(u64 handle) {
  static Stream* legacy = new_stream();
  thread_local Stream* own = new_stream();
  return handle <= LEGACY_STREAM ? legacy : handle == PER_THREAD_STREAM ? own : handles.contains(handle) ? handles[handle] : nullptr;
}

void finish(const Event& event) {
  for (auto [stream, count] : event) {
    for (; stream->done < count; stream->done++) {
      auto work = std::move(stream->work.front());
      stream->work.pop_front();
      if (!failure) work();
    }
  }
}

Event so_far(Stream* stream) { return {{stream, stream->done + stream->work.size()}}; }

Event everything() {
  Event event;
  for (Stream& stream : streams) event.push_back(so_far(&stream)[0]);
  return event;
}

// Empty if the driver would refuse the launch.
std::function<void()> prepare(const Node& node) {
  Function* function = node.function;
  bool is_flat = node.grid[1] * node.grid[2] * node.block[1] * node.block[2] == 1 && !node.shared_bytes && !node.extra;
  if (!is_flat || !node.grid[0] || node.grid[0] >> 31 || int(node.block[0]) > function->kernel->most_threads) return {};
  Launch launch{function->kernel, function->name, node.grid[0], node.block[0], {}};
  for (int i = 0; i < launch.kernel->parameters; i++) launch.arguments.push_back(*static_cast<u64*>(node.arguments[i]));
  return [launch, function] {
    try {
      if (!function->module->is_loaded) throw Fault{INVALID_HANDLE, "its module is unloaded"};
      run(launch, settings.most_blocks);
    } catch (const Fault& fault) {
      fprintf(stderr, "emulated GPU: %s: %s\n", launch.name.c_str(), fault.text.c_str());
      failure = fault.status;
    }
  };
}

}  // namespace

#define IN_CONTEXT                              \
  std::lock_guard guard(lock);                  \
  if (contexts.empty()) return INVALID_CONTEXT; \
  if (failure) return failure
#define ON_STREAM                     \
  IN_CONTEXT;                         \
  Stream* stream = stream_of(handle); \
  if (!stream) return INVALID_HANDLE

extern "C" {

Settings* emulator_settings() { return &settings; }
Scalar emulator_scalar(const char* name) { return find_scalar(name); }

// Devices and contexts

int cuInit(u32 flags) { return flags ? INVALID_VALUE : SUCCESS; }
int cuDriverGetVersion(int* version) { return *version = 13000, SUCCESS; }
int cuDeviceGetCount(int* count) { return *count = 1, SUCCESS; }
int cuDeviceGet(int* device, int number) { return *device = number, SUCCESS; }
int cuDevicePrimaryCtxRetain(void** context, int) { return *context = &settings, SUCCESS; }
int cuDevicePrimaryCtxGetState(int, u32* flags, int* is_active) { return *flags = 0, *is_active = 1, SUCCESS; }
int cuCtxPushCurrent(void* context) { return contexts.push_back(context), SUCCESS; }

int cuDeviceGetAttribute(int* value, int attribute, int) {
  constexpr int MAX_GRID_DIM_X = 5, MAJOR = 75, MINOR = 76;
  int version = settings.architecture;
  *value = attribute == MAX_GRID_DIM_X ? INT32_MAX : attribute == MAJOR ? version / 10 : attribute == MINOR ? version % 10 : 0;
  return SUCCESS;
}

int cuCtxPopCurrent(void** context) {
  if (contexts.empty()) return INVALID_CONTEXT;
  if (context) *context = contexts.back();
  return contexts.pop_back(), SUCCESS;
}

int cuCtxSynchronize() {
  IN_CONTEXT;
  return finish(everything()), failure;
}

// Streams and events

int cuStreamCreate(u64* handle, u32) {
  IN_CONTEXT;
  for (*handle = FIRST_STREAM; handles.contains(*handle);) *handle += 16;
  return handles[*handle] = new_stream(), SUCCESS;
}

int cuStreamDestroy(u64 handle) {
  ON_STREAM;
  return handles.erase(handle), SUCCESS;
}

int cuStreamGetId(u64 handle, u64* id) {
  ON_STREAM;
  return *id = stream->id, SUCCESS;
}

int cuStreamIsCapturing(u64 handle, int* status) {
  ON_STREAM;
  return *status = 0, SUCCESS;
}

int cuStreamSynchronize(u64 handle) {
  ON_STREAM;
  return finish(so_far(stream)), failure;
}

int cuStreamWaitEvent(u64 handle, Event* event, u32) {
  ON_STREAM;
  Event others = *event;
  std::erase_if(others, [&](auto mark) { return mark.first == stream; });
  return stream->work.push_back([others] { finish(others); }), SUCCESS;
}

int cuEventCreate(Event** event, u32) {
  IN_CONTEXT;
  return *event = new Event, SUCCESS;
}

int cuEventRecord(Event* event, u64 handle) {
  ON_STREAM;
  return *event = so_far(stream), SUCCESS;
}

int cuCtxRecordEvent(void*, Event* event) {
  std::lock_guard guard(lock);
  return *event = everything(), failure;
}

int cuEventQuery(Event* event) {
  IN_CONTEXT;
  for (auto [stream, count] : *event) {
    if (stream->done < count) return NOT_READY;
  }
  return SUCCESS;
}

int cuEventSynchronize(Event* event) {
  IN_CONTEXT;
  return finish(*event), failure;
}

// Memory

int cuDeviceTotalMem(u64* bytes, int) { return *bytes = settings.capacity, SUCCESS; }

int cuMemAlloc(u64* address, u64 size) {
  IN_CONTEXT;
  if (!size) return INVALID_VALUE;
  if (size > settings.capacity - memory.held) return OUT_OF_MEMORY;
  return *address = memory.allocate(size, settings.fill), SUCCESS;
}

int cuMemFree(u64 address) {
  IN_CONTEXT;
  finish(everything());
  return memory.release(address) ? SUCCESS : INVALID_VALUE;
}

int cuMemcpyHtoDAsync(u64 target, const u8* source, u64 size, u64 handle) {
  ON_STREAM;
  u8* place = memory.find(target, size);
  if (!place) return INVALID_VALUE;
  return stream->work.push_back([place, staged = std::vector(source, source + size)] { std::ranges::copy(staged, place); }), SUCCESS;
}

int cuMemcpyDtoHAsync(u8* target, u64 source, u64 size, u64 handle) {
  ON_STREAM;
  u8* place = memory.find(source, size);
  if (!place) return INVALID_VALUE;
  return stream->work.push_back([=] { memcpy(target, place, size); }), SUCCESS;
}

int cuMemcpyDtoDAsync(u64 target, u64 source, u64 size, u64 handle) {
  IN_CONTEXT;
  u8* place = memory.find(target, size);
  return place ? cuMemcpyDtoHAsync(place, source, size, handle) : INVALID_VALUE;
}

// Kernels and graphs

int cuModuleLoadData(Module** module, const char* text) {
  IN_CONTEXT;
  return *module = new Module{text}, SUCCESS;
}

int cuModuleUnload(Module* module) {
  IN_CONTEXT;
  return module->is_loaded = false, SUCCESS;
}

int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  Kernel* kernel = settings.load_kernel(module->text.c_str(), name);  // in Python, and so outside the lock
  IN_CONTEXT;
  return kernel ? *function = new Function{module, kernel, name}, SUCCESS : INVALID_PTX;
}

int cuLaunchKernel(Function* function, u32 blocks, u32 rows, u32 layers, u32 threads, u32 height, u32 depth,
                   u32 shared_bytes, u64 handle, void** arguments, void** extra) {
  ON_STREAM;
  auto work = prepare({function, {blocks, rows, layers}, {threads, height, depth}, shared_bytes, arguments, extra});
  return work ? stream->work.push_back(work), SUCCESS : INVALID_VALUE;
}

int cuGraphCreate(Graph** graph, u32) { return *graph = new Graph, SUCCESS; }
int cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, u64) { return *executable = new Graph(*graph), SUCCESS; }
int cuGraphDestroy(Graph* graph) { return delete graph, SUCCESS; }
int cuGraphExecDestroy(Graph* graph) { return delete graph, SUCCESS; }

// Only a chain is taken. A node is its number, counted from 1.
int cuGraphAddKernelNode(u64* number, Graph* graph, const u64* before, size_t count, const Node* node) {
  IN_CONTEXT;
  auto work = prepare(*node);
  if (!work || count != !graph->empty() || (count && before[0] != graph->size())) return INVALID_VALUE;
  return graph->push_back(work), *number = graph->size(), SUCCESS;
}

int cuGraphExecKernelNodeSetParams(Graph* graph, u64 number, const Node* node) {
  IN_CONTEXT;
  auto work = prepare(*node);
  return work ? graph->at(number - 1) = work, SUCCESS : INVALID_VALUE;
}

int cuGraphLaunch(Graph* graph, u64 handle) {
  ON_STREAM;
  return stream->work.insert(stream->work.end(), graph->begin(), graph->end()), SUCCESS;
}

// How libraries find the rest

int cuGetExportTable(const void** table, const void*) { return *table = nullptr, NOT_SUPPORTED; }

int cuGetProcAddress_v2(const char* name, void** function, int, u64, int* status) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  *function = dlsym(self, name);
  if (status) *status = !*function;
  return SUCCESS;
}

}  // extern "C"
