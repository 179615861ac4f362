// NCCL between the processes of one machine.
//
// Each communicator has a thread that runs its collectives in order, once their streams have come
// that far, through a file that all ranks map. As with the real library, a collective waits for
// ever for a rank that is gone, and one that is aborted ends without an error or a result.

#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <filesystem>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "device.h"

using namespace emulator;

namespace {

constexpr size_t kSlotBytes = 1 << 20;  // a longer message goes in pieces

enum class Kind { kAllReduce, kBroadcast, kAllGather, kReduceScatter };
const char* const kKindNames[] = {"all-reduce", "broadcast", "all-gather", "reduce-scatter"};

struct Collective {
  Kind kind;
  const void* input;
  void* output;
  size_t count;  // of an all-gather or a reduce-scatter, one rank's part
  ncclDataType_t type;
  ncclRedOp_t reduction = ncclSum;
  int root = 0;
  bool breaks_link = false;
  Pending after;
  std::shared_ptr<Work> work;
};

// One rank's part of the shared file.
struct Slot {
  std::atomic<long> num_barriers;
  size_t host;
  int gpu;
  char call[64];  // its current collective, in words
  alignas(64) char data[kSlotBytes];
};

std::atomic<bool> breaks_next_link{false};
thread_local int group_depth = 0;  // NCCL's groups belong to a thread
thread_local std::vector<ncclComm_t> aborted_in_group;

// Calls `visit` with a value of the type, and one of the type in which NCCL adds it up.
template <typename Visit>
void with_type(ncclDataType_t type, Visit visit) {
  switch (type) {
    case ncclInt8: return visit(int8_t{}, int8_t{});
    case ncclInt32: return visit(int32_t{}, int32_t{});
    case ncclUint32: return visit(uint32_t{}, uint32_t{});
    case ncclInt64: return visit(int64_t{}, int64_t{});
    case ncclUint64: return visit(uint64_t{}, uint64_t{});
    case ncclFloat16: return visit(__half{}, float{});
    case ncclBfloat16: return visit(__nv_bfloat16{}, float{});
    case ncclFloat32: return visit(float{}, float{});
    case ncclFloat64: return visit(double{}, double{});
    default: return visit(uint8_t{}, uint8_t{});  // fp8 too, which is only ever moved
  }
}

size_t size_of(ncclDataType_t type) {
  size_t size = 0;
  with_type(type, [&](auto value, auto) { size = sizeof value; });
  return size;
}

template <typename T>
T combine(ncclRedOp_t reduction, T first, T second) {
  switch (reduction) {
    case ncclProd: return first * second;
    case ncclMax: return std::max(first, second);
    case ncclMin: return std::min(first, second);
    default: return first + second;
  }
}

}  // namespace

struct ncclComm {
  const int rank, size, device = current_device();
  std::atomic<ncclResult_t> error{ncclSuccess};

  ncclComm(int rank, int size) : rank(rank), size(size) {}

  // Like the real one's, this wait for the other ranks cannot be aborted.
  ncclResult_t connect(const char* path) {
    int file = open(path, O_CREAT | O_RDWR, 0600);
    if (file < 0 || ftruncate(file, size * sizeof(Slot))) return ncclSystemError;
    void* memory = mmap(nullptr, size * sizeof(Slot), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (memory == MAP_FAILED) return ncclSystemError;
    slots = static_cast<Slot*>(memory);
    const char* host = getenv("NCCL_HOSTID");
    slots[rank].host = std::hash<std::string>{}(host ? host : "");
    slots[rank].gpu = physical_index(device);
    barrier();
    unlink(path);
    for (int other = 0; other < size; other++) {
      bool is_same_gpu = slots[other].host == slots[rank].host && slots[other].gpu == slots[rank].gpu;
      if (other != rank && is_same_gpu) {
        fprintf(stderr, "Emulated NCCL: ranks %d and %d are on the same GPU.\n", rank, other);
        return ncclInvalidUsage;
      }
    }
    thread = std::thread(&ncclComm::serve, this);
    return ncclSuccess;
  }

  ncclResult_t submit(Collective collective, cudaStream_t stream) {
    emulator_counts.nccl_collectives++;
    collective.breaks_link = breaks_next_link.exchange(false);
    collective.after = pending_on(stream);
    std::lock_guard lock(mutex);
    if (is_closing) return ncclInvalidUsage;
    collective.work = enqueue(stream, device);
    queue.push_back(std::move(collective));
    changed.notify_all();
    return ncclSuccess;
  }

  void mark_aborted() {
    is_aborted = true;
    wake_waiters();
  }

  // Returns when all queued collectives have ended. The object stays, for calls that race this.
  void shut_down() {
    {
      std::lock_guard lock(mutex);
      if (std::exchange(is_closing, true)) return;
      changed.notify_all();
    }
    thread.join();
    munmap(slots, size * sizeof(Slot));
  }

 private:
  Slot* slots = nullptr;
  std::atomic<bool> is_aborted{false};
  bool is_closing = false;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Collective> queue;
  std::thread thread;

  void serve() {
    while (true) {
      std::unique_lock lock(mutex);
      changed.wait(lock, [&] { return is_closing || !queue.empty(); });
      if (queue.empty()) return;
      Collective collective = std::move(queue.front());
      queue.pop_front();
      lock.unlock();
      wait_for(collective.after, &is_aborted);
      if (!is_aborted) run(collective);
      finish(*collective.work);
    }
  }

  void run(const Collective& collective) {
    // Late on purpose, so that a stream which has not waited for the result reads too early.
    usleep(500);
    size_t num_bytes = collective.count * size_of(collective.type);
    snprintf(slots[rank].call, sizeof slots[rank].call, "%s of %zu of type %d, op %d, root %d",
             kKindNames[int(collective.kind)], collective.count, collective.type,
             collective.reduction, collective.root);
    if (!barrier()) return;
    for (int other = 0; other < size; other++) {
      if (strcmp(slots[other].call, slots[rank].call)) {
        fprintf(stderr, "Emulated NCCL: MISMATCH. Rank %d: %s. Rank %d: %s.\n", rank,
                slots[rank].call, other, slots[other].call);
        return hang();
      }
    }
    size_t piece = kSlotBytes / size / 8 * 8, offset = 0;
    do {
      size_t length = std::min(piece, num_bytes - offset);
      send(collective, num_bytes, offset, length);
      if (!barrier()) return;
      receive(collective, num_bytes, offset, collective.breaks_link ? length / 16 * 8 : length);
      if (!barrier()) return;
    } while ((offset += piece) < num_bytes);
    if (collective.breaks_link) {
      error = ncclRemoteError;
      hang();
    }
  }

  void send(const Collective& collective, size_t num_bytes, size_t offset, size_t length) {
    if (collective.kind == Kind::kBroadcast && collective.root != rank) return;
    int num_parts = collective.kind == Kind::kReduceScatter ? size : 1;
    auto input = static_cast<const char*>(collective.input);
    for (int part = 0; part < num_parts; part++) {
      memcpy(slots[rank].data + place_of(part), input + part * num_bytes + offset, length);
    }
  }

  void receive(const Collective& collective, size_t num_bytes, size_t offset, size_t length) {
    char* output = static_cast<char*>(collective.output) + offset;
    switch (collective.kind) {
      case Kind::kBroadcast:
        memcpy(output, slots[collective.root].data, length);
        return;
      case Kind::kAllGather:
        for (int other = 0; other < size; other++) {
          memcpy(output + other * num_bytes, slots[other].data, length);
        }
        return;
      case Kind::kAllReduce: return reduce(collective, output, place_of(0), length);
      case Kind::kReduceScatter: return reduce(collective, output, place_of(rank), length);
    }
  }

  void reduce(const Collective& collective, char* output, size_t place, size_t length) {
    with_type(collective.type, [&]<typename T, typename Sum>(T, Sum) {
      auto value = [&](int of, size_t i) { return Sum(reinterpret_cast<T*>(slots[of].data + place)[i]); };
      for (size_t i = 0; i < length / sizeof(T); i++) {
        Sum result = value(0, i);
        for (int other = 1; other < size; other++) {
          result = combine(collective.reduction, result, value(other, i));
        }
        reinterpret_cast<T*>(output)[i] = T(collective.reduction == ncclAvg ? Sum(result / size) : result);
      }
    });
  }

  size_t place_of(int part) const { return part * (kSlotBytes / size / 8 * 8); }

  // Returns false if this rank is aborted before all have come.
  bool barrier() {
    long number = ++slots[rank].num_barriers;
    for (int other = 0, pause_us = 20; other < size; other++) {
      while (slots[other].num_barriers < number) {
        if (is_aborted) return false;
        usleep(pause_us = std::min(pause_us * 5 / 4, 2000));
      }
    }
    return true;
  }

  void hang() {
    while (!is_aborted) usleep(1000);
  }
};

namespace {

// The real one frees memory, which may wait for all other work on the device (pytorch#119797).
void finish_abort(ncclComm_t comm) {
  comm->shut_down();
  const char* syncs = getenv("FAKE_ABORT_SYNCS");
  if (syncs && strcmp(syncs, "0")) wait_for_device(comm->device);
}

}  // namespace

extern "C" {

void emulator_break_next_collective() { breaks_next_link = true; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  unsigned long number;
  if (getrandom(&number, sizeof number, 0) != sizeof number) return ncclSystemError;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "emulated-nccl-%lx", number);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  *comm = new ncclComm(rank, size);
  return (*comm)->connect((std::filesystem::temp_directory_path() / id.internal).c_str());
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return ncclCommInitRank(comm, size, id, rank);
}

ncclResult_t ncclCommFinalize(ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (comm) comm->shut_down();
  return ncclSuccess;
}

// In a group, all communicators are marked before any waits.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  comm->mark_aborted();
  if (group_depth) {
    aborted_in_group.push_back(comm);
  } else {
    finish_abort(comm);
  }
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  group_depth++;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (!group_depth) return ncclInvalidUsage;
  if (--group_depth == 0) std::ranges::for_each(std::exchange(aborted_in_group, {}), finish_abort);
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* error) {
  *error = comm->error;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return comm->submit({Kind::kAllReduce, input, output, count, type, reduction}, stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t comm, cudaStream_t stream) {
  return comm->submit({Kind::kReduceScatter, input, output, count, type, reduction}, stream);
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return comm->submit({Kind::kAllGather, input, output, count, type}, stream);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return comm->submit({Kind::kBroadcast, input, output, count, type, ncclSum, root}, stream);
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

}  // extern "C"
