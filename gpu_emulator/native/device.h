// What the emulated runtime and the emulated NCCL share: devices, streams and counters.
//
// Kernels run at once on the host, so the only work that is ever pending is a collective.
// A stream, or an event, is the list of the collectives that must finish before it goes on.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <memory>
#include <vector>

namespace emulator {

struct Work {
  int device;
  std::atomic<bool> is_done{false};
};
using Pending = std::vector<std::shared_ptr<Work>>;

// In the order of `Counts` in __init__.py.
struct Counts {
  std::atomic<long> stream_waits, device_waits, event_waits, nccl_collectives;
};
extern "C" Counts emulator_counts;

int current_device();
int physical_index(int device);  // as it is without CUDA_VISIBLE_DEVICES

Pending pending_on(cudaStream_t stream);
std::shared_ptr<Work> enqueue(cudaStream_t stream, int device);
void finish(Work& work);

// Returns early once `give_up` is set, if `wake_waiters` is called after that.
void wait_for(const Pending& works, const std::atomic<bool>* give_up = nullptr);
void wait_for_device(int device);
void wake_waiters();

}  // namespace emulator
