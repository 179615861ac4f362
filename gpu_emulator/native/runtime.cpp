// The CUDA runtime, as far as torch uses it. Device memory is host memory.

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <sstream>

#include "device.h"

namespace emulator {
namespace {

constexpr int kMaxDevices = 16;
constexpr size_t kDeviceBytes = 80ul << 30;
constexpr int kPinned = -1;  // in place of a device

struct Queue {  // a stream or an event
  Pending pending;
  std::chrono::steady_clock::time_point recorded_at;
};

struct Allocation {
  size_t size;
  int device;
};

struct State {
  std::mutex mutex;
  std::condition_variable work_finished;
  std::atomic<pid_t> started_in{0};
  std::vector<int> visible;
  bool has_context[kMaxDevices] = {};
  Queue default_streams[kMaxDevices];
  Pending all_pending;
  std::map<const char*, Allocation> allocations;
  std::atomic<int> sticky_error{cudaSuccess};
};

// Never destroyed, since torch calls the runtime while the process exits.
State& state = *new State;
thread_local int current = 0;
thread_local bool is_dry_run = false;
thread_local cudaError_t launch_error = cudaSuccess;

int num_gpus() {
  const char* count = getenv("FAKE_GPUS");
  return std::min(count ? atoi(count) : 1, kMaxDevices);
}

std::vector<int> visible_gpus() {
  std::vector<int> indices;
  const char* listed = getenv("CUDA_VISIBLE_DEVICES");
  if (!listed) {
    for (int index = 0; index < num_gpus(); index++) indices.push_back(index);
    return indices;
  }
  std::istringstream names(listed);
  for (int index; names >> index && 0 <= index && index < num_gpus(); names.ignore()) {
    indices.push_back(index);
  }
  return indices;
}

// Like CUDA, it reads CUDA_VISIBLE_DEVICES once, and is of no use in a process forked after that.
cudaError_t start() {
  if (!state.started_in) {
    std::lock_guard lock(state.mutex);
    if (!state.started_in) {
      state.visible = visible_gpus();
      state.started_in = getpid();
    }
  }
  if (state.started_in != getpid()) return cudaErrorInitializationError;
  return state.visible.empty() ? cudaErrorNoDevice : cudaSuccess;
}

// For each call that needs a working context.
cudaError_t use_context() {
  if (cudaError_t error = start()) return error;
  state.has_context[current] = true;
  return cudaError_t(state.sticky_error.load());
}

#define CHECK(call) \
  if (cudaError_t error = (call)) return error

Queue& queue_of(void* handle) {
  bool is_default = !handle || handle == cudaStreamLegacy || handle == cudaStreamPerThread;
  return is_default ? state.default_streams[current] : *static_cast<Queue*>(handle);
}

void drop_finished(Pending& works) {
  std::erase_if(works, [](auto& work) { return work->is_done.load(); });
}

Pending pending_in(void* handle) {
  std::lock_guard lock(state.mutex);
  Pending& works = queue_of(handle).pending;
  drop_finished(works);
  return works;
}

cudaError_t allocate(void** address, size_t size, int device) {
  CHECK(use_context());
  size = std::max<size_t>(size, 1);
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return cudaErrorMemoryAllocation;
  // So that a loader process which touches device memory crashes.
  if (device != kPinned) madvise(memory, size, MADV_DONTFORK);
  std::lock_guard lock(state.mutex);
  state.allocations[static_cast<char*>(memory)] = {size, device};
  *address = memory;
  return cudaSuccess;
}

cudaError_t release(void* address) {
  CHECK(use_context());
  if (!address) return cudaSuccess;
  wait_for_device(current);
  std::lock_guard lock(state.mutex);
  auto entry = state.allocations.extract(static_cast<char*>(address));
  if (!entry) return cudaErrorInvalidValue;
  munmap(address, entry.mapped().size);
  return cudaSuccess;
}

int succeed() { return 0; }

}  // namespace

Counts emulator_counts;

int current_device() { return current; }

int physical_index(int device) { return state.visible.at(device); }

Pending pending_on(cudaStream_t stream) { return pending_in(stream); }

std::shared_ptr<Work> enqueue(cudaStream_t stream, int device) {
  auto work = std::make_shared<Work>(device);
  std::lock_guard lock(state.mutex);
  drop_finished(state.all_pending);
  state.all_pending.push_back(work);
  queue_of(stream).pending.push_back(work);
  return work;
}

void finish(Work& work) {
  work.is_done = true;
  wake_waiters();
}

void wake_waiters() {
  std::lock_guard lock(state.mutex);
  state.work_finished.notify_all();
}

void wait_for(const Pending& works, const std::atomic<bool>* give_up) {
  std::unique_lock lock(state.mutex);
  for (auto& work : works) {
    state.work_finished.wait(lock, [&] { return work->is_done || (give_up && *give_up); });
  }
}

void wait_for_device(int device) {
  std::unique_lock lock(state.mutex);
  Pending works = state.all_pending;
  lock.unlock();
  std::erase_if(works, [&](auto& work) { return work->device != device; });
  wait_for(works);
}

}  // namespace emulator

using namespace emulator;

extern "C" {

// For the emulator's Python side.

void emulator_set_dry_run(bool is_on) { is_dry_run = is_on; }
void emulator_set_sticky_error(int code) { state.sticky_error = code; }
int emulator_sticky_error() { return state.sticky_error; }
int emulator_num_gpus() { return num_gpus(); }
bool emulator_has_context(int device) { return state.has_context[device]; }

void emulator_catch_up(cudaStream_t stream, int device) {
  wait_for(pending_in(stream ? static_cast<void*>(stream) : &state.default_streams[device]));
}

// A kernel does nothing. Outside a dry run no one computes its result either, which must not pass.
int emulator_launch() {
  if (!is_dry_run) launch_error = cudaErrorNotSupported;
  return cudaPeekAtLastError();
}

// Devices.

cudaError_t cudaPeekAtLastError() {
  return state.sticky_error ? cudaError_t(state.sticky_error.load()) : launch_error;
}

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  launch_error = cudaSuccess;
  return error;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  CHECK(start());
  *count = state.visible.size();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  CHECK(start());
  *device = current;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  CHECK(start());
  if (device < 0 || device >= int(state.visible.size())) return cudaErrorInvalidDevice;
  current = device;
  state.has_context[device] = true;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) { return cudaDriverGetVersion(version); }

// An H100's limits, so that torch takes the paths that it takes there.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  CHECK(start());
  cudaDeviceProp& p = *properties = {};
  strcpy(p.name, "Emulated GPU");
  p.major = 9;
  p.totalGlobalMem = kDeviceBytes;
  p.multiProcessorCount = 132;
  p.warpSize = p.maxBlocksPerMultiProcessor = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = p.sharedMemPerMultiprocessor = 227 << 10;
  p.regsPerBlock = p.regsPerMultiprocessor = 65536;
  p.l2CacheSize = 50 << 20;
  p.unifiedAddressing = 1;
  p.uuid.bytes[0] = p.pciBusID = physical_index(device) + 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  bool is_major = attribute == cudaDevAttrComputeCapabilityMajor;
  bool is_minor = attribute == cudaDevAttrComputeCapabilityMinor;
  *value = is_major ? 9 : is_minor ? 0 : 1024;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* name, int size, int device) {
  snprintf(name, size, "0000:%02x:00.0", physical_index(device) + 1);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  CHECK(use_context());
  emulator_counts.device_waits++;
  wait_for_device(current);
  return cudaSuccess;
}

// Memory.

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kDeviceBytes;
  return use_context();
}

cudaError_t cudaMalloc(void** address, size_t size) { return allocate(address, size, current); }
cudaError_t cudaFree(void* address) { return release(address); }
cudaError_t cudaFreeHost(void* address) { return release(address); }

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return allocate(address, size, kPinned);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  CHECK(use_context());
  *attributes = {};
  auto address = static_cast<const char*>(pointer);
  std::lock_guard lock(state.mutex);
  auto after = state.allocations.upper_bound(address);
  if (after == state.allocations.begin()) return cudaSuccess;
  auto& [first, allocation] = *std::prev(after);
  if (address < first + allocation.size) {
    attributes->type = allocation.device == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    attributes->device = std::max(allocation.device, 0);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  CHECK(use_context());
  if (is_dry_run) return cudaSuccess;
  wait_for(pending_in(stream));
  memmove(to, from, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  emulator_counts.stream_waits++;
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t size,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t size, cudaStream_t stream) {
  CHECK(use_context());
  if (is_dry_run) return cudaSuccess;
  wait_for(pending_in(stream));
  memset(address, value, size);
  return cudaSuccess;
}

// Streams.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  CHECK(use_context());
  *stream = reinterpret_cast<cudaStream_t>(new Queue);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  CHECK(use_context());
  return pending_in(stream).empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  CHECK(use_context());
  emulator_counts.stream_waits++;
  wait_for(pending_in(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  CHECK(use_context());
  Pending awaited = pending_in(event);
  std::lock_guard lock(state.mutex);
  Pending& works = queue_of(stream).pending;
  for (auto& work : awaited) {
    if (std::ranges::find(works, work) == works.end()) works.push_back(work);
  }
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return use_context();
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

// Events.

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  CHECK(use_context());
  *event = reinterpret_cast<cudaEvent_t>(new Queue);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete reinterpret_cast<Queue*>(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  CHECK(use_context());
  Pending works = pending_in(stream);
  std::lock_guard lock(state.mutex);
  queue_of(event) = {works, std::chrono::steady_clock::now()};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  CHECK(use_context());
  return pending_in(event).empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  CHECK(use_context());
  emulator_counts.event_waits++;
  wait_for(pending_in(event));
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t first, cudaEvent_t last) {
  auto elapsed = queue_of(last).recorded_at - queue_of(first).recorded_at;
  *ms = std::chrono::duration<float, std::milli>(elapsed).count();
  return cudaSuccess;
}

// What host code asks about a kernel before it launches it.

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int,
                                                                   size_t, unsigned) {
  *count = 2;
  return cudaSuccess;
}

// The driver's functions are those of driver.cpp. Any other does nothing.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  void* found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : reinterpret_cast<void*>(succeed);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

}  // extern "C"
