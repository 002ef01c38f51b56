// NCCL's collectives, between the processes of one machine, through a file that they all map.
//
// A collective returns when every rank has come to it. If one never will, since it has died, been stopped or
// fallen silent, the collective returns as well, with no error. Its stream is then stuck, as on a GPU.

// nccl.h includes these without using them, and they need headers that torch's packages lack.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__

#include <fcntl.h>
#include <nccl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <fstream>
#include <random>
#include <string>
#include <vector>

#include "imitation.h"

using namespace imitation;
using Bytes = std::vector<char>;

constexpr long kBytesOfACommunicator = 600L << 20;  // taken from the device, outside torch's allocator
constexpr size_t kBytesInOneRound = 1 << 20;

// One rank's part of the shared file.
struct Mailbox {
  std::atomic<pid_t> process;
  std::atomic<bool> is_silent;
  std::atomic<long> rounds_written, rounds_read;
  char bytes[kBytesInOneRound];
};

struct ncclComm {
  std::string name;
  int rank, size, device;
  Mailbox* mailboxes;
  int splits = 0;
  std::atomic<bool> is_stuck = false;
  std::atomic<bool> has_ended = false;
};

namespace {

auto& communicators = *new std::vector<ncclComm_t>;
thread_local const char* last_error = "";

bool is_lost(const Mailbox& peer) {
  if (!peer.process) return false;  // it has yet to join
  std::string status;
  getline(std::ifstream("/proc/" + std::to_string(peer.process) + "/stat"), status);
  char state = status.empty() ? 'X' : status[status.rfind(')') + 2];
  return peer.is_silent || strchr("XZT", state);
}

// Returns false if some rank will never get to this round.
bool await_all(ncclComm_t comm, std::atomic<long> Mailbox::*rounds, long round) {
  for (Mailbox* peer = comm->mailboxes; peer < comm->mailboxes + comm->size; peer++) {
    for (int looks = 1; peer->*rounds < round; looks++) {
      if (looks % 64 == 0 && (comm->has_ended || is_lost(*peer)) && peer->*rounds < round) return false;
      usleep(std::min(50 * looks, 2000));
    }
  }
  return true;
}

// Returns the bytes of every rank, or nothing if one is lost.
std::vector<Bytes> exchange(ncclComm_t comm, const void* source, size_t size) {
  std::vector<Bytes> parts(comm->size);
  Mailbox& own = comm->mailboxes[comm->rank];
  for (size_t done = 0; done < size; done += kBytesInOneRound) {
    size_t length = std::min(size - done, kBytesInOneRound);
    if (own.is_silent || !await_all(comm, &Mailbox::rounds_read, own.rounds_written)) return {};
    memcpy(own.bytes, static_cast<const char*>(source) + done, length);
    if (!await_all(comm, &Mailbox::rounds_written, ++own.rounds_written)) return {};
    for (int rank = 0; rank < comm->size; rank++)
      parts[rank].insert(parts[rank].end(), comm->mailboxes[rank].bytes, comm->mailboxes[rank].bytes + length);
    own.rounds_read++;
  }
  return parts;
}

// Every collective is an exchange of all inputs, after which each rank works out its own result.
ncclResult_t collective(ncclComm_t comm, cudaStream_t stream, const void* source, size_t size,
                        std::function<void(const std::vector<Bytes>&)> finish) {
  counts.collectives++;
  cudaError_t error = submit(stream, [=](cudaStream_t running_on) {
    auto parts = comm->is_stuck ? std::vector<Bytes>() : exchange(comm, source, size);
    if (!parts.empty()) return finish(parts);
    comm->is_stuck = !comm->has_ended;
    obstruct(running_on, &comm->is_stuck);
  });
  return error ? ncclUnhandledCudaError : ncclSuccess;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16(float value) {
    uint32_t wide = std::bit_cast<uint32_t>(value);
    uint32_t rounded_to_even = wide + 0x7fff + (wide >> 16 & 1);
    bits = (value == value ? rounded_to_even : wide | 0x400000) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

// Calls `use` with a value of the C++ type that stands for `type`.
template <class Use>
void with_type(ncclDataType_t type, Use use) {
  switch (type) {
    case ncclInt8: return use(int8_t{});
    case ncclInt32: return use(int32_t{});
    case ncclUint32: return use(uint32_t{});
    case ncclInt64: return use(int64_t{});
    case ncclUint64: return use(uint64_t{});
    case ncclFloat16: return use(_Float16{});
    case ncclBfloat16: return use(BFloat16{0});
    case ncclFloat32: return use(float{});
    case ncclFloat64: return use(double{});
    default: return use(uint8_t{});
  }
}

size_t size_of(size_t count, ncclDataType_t type) {
  with_type(type, [&](auto example) { count *= sizeof example; });
  return count;
}

// Like CUDA's `fmax` and `fmin`, the extremes pass over a NaN.
template <class T>
T combine(T left, T right, ncclRedOp_t operation) {
  switch (operation) {
    case ncclProd: return left * right;
    case ncclMax: return right > left || left != left ? right : left;
    case ncclMin: return right < left || left != left ? right : left;
    default: return left + right;
  }
}

void reduce(const std::vector<Bytes>& parts, size_t first, size_t count, ncclDataType_t type, ncclRedOp_t operation,
            void* target) {
  with_type(type, [&]<class T>(T) {
    auto value = [&](size_t rank, size_t place) { return reinterpret_cast<const T*>(parts[rank].data())[first + place]; };
    for (size_t place = 0; place < count; place++) {
      T total = value(0, place);
      for (size_t rank = 1; rank < parts.size(); rank++) total = combine(total, value(rank, place), operation);
      static_cast<T*>(target)[place] = operation == ncclAvg ? T(total / T(parts.size())) : total;
    }
  });
}

ncclResult_t join(ncclComm_t* joined, const std::string& name, int size, int rank) {
  if (enter()) return ncclUnhandledCudaError;
  if (!take_device_memory(current_device(), kBytesOfACommunicator)) {
    last_error = "Cuda failure 2 'out of memory'";
    return ncclUnhandledCudaError;
  }
  std::string path = getenv("IMITATION_FOLDER") + ("/nccl-" + name);
  int file = open(path.c_str(), O_RDWR | O_CREAT, 0600);
  if (file < 0 || ftruncate(file, size * sizeof(Mailbox))) return ncclSystemError;
  void* shared = mmap(nullptr, size * sizeof(Mailbox), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  auto comm = new ncclComm{name, rank, size, current_device(), static_cast<Mailbox*>(shared)};
  comm->mailboxes[rank].process = getpid();
  auto devices = exchange(comm, &comm->device, sizeof comm->device);
  unlink(path.c_str());
  if (devices.empty()) return ncclRemoteError;
  counts.communicators++;
  auto held = lock();
  communicators.push_back(comm);
  *joined = comm;
  return ncclSuccess;
}

ncclResult_t not_imitated() {
  last_error = "the imitation of NCCL has no messages between two ranks";
  return ncclInvalidUsage;
}

}  // namespace

extern "C" {

void imitation_fall_silent() {
  auto held = lock();
  for (ncclComm_t comm : communicators) comm->mailboxes[comm->rank].is_silent = true;
}

// Communicators

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%d-%u", getpid(), std::random_device()());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return join(comm, id.internal, size, rank);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank, ncclConfig_t*) {
  return join(comm, id.internal, size, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* comm, ncclConfig_t*) {
  struct Wish {
    int color, key, rank;
    auto operator<=>(const Wish&) const = default;
  } own{color, key, parent->rank};
  std::string name = parent->name + "-" + std::to_string(parent->splits++) + "-" + std::to_string(color);
  int size = 0, rank = 0;
  for (const Bytes& part : exchange(parent, &own, sizeof own)) {
    auto& wish = *reinterpret_cast<const Wish*>(part.data());
    size += wish.color == color;
    rank += wish.color == color && wish < own;
  }
  *comm = nullptr;
  if (size == 0) return ncclRemoteError;
  return color == NCCL_SPLIT_NOCOLOR ? ncclSuccess : join(comm, name, size, rank);
}

// The streams that were stuck behind it go on. Its memory stays, since their positions point into it.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm->has_ended.exchange(true)) return_device_memory(comm->device, kBytesOfACommunicator);
  comm->is_stuck = false;
  return ncclSuccess;
}

// Unlike an abort, this waits for the communicator's work.
ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  while (comm->is_stuck) usleep(10000);
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  ncclCommFinalize(comm);
  return ncclCommAbort(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = ncclSuccess;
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

const char* ncclGetLastError(ncclComm_t) { return last_error; }
ncclResult_t ncclGroupStart() { return ncclSuccess; }
ncclResult_t ncclGroupEnd() { return ncclSuccess; }

// Collectives

ncclResult_t ncclAllReduce(const void* source, void* target, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, source, size_of(count, type),
                    [=](auto& parts) { reduce(parts, 0, count, type, operation, target); });
}

ncclResult_t ncclReduce(const void* source, void* target, size_t count, ncclDataType_t type, ncclRedOp_t operation,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, source, size_of(count, type), [=](auto& parts) {
    if (comm->rank == root) reduce(parts, 0, count, type, operation, target);
  });
}

ncclResult_t ncclReduceScatter(const void* source, void* target, size_t count, ncclDataType_t type,
                               ncclRedOp_t operation, ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, source, size_of(count * comm->size, type),
                    [=](auto& parts) { reduce(parts, count * comm->rank, count, type, operation, target); });
}

ncclResult_t ncclAllGather(const void* source, void* target, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return collective(comm, stream, source, size_of(count, type), [=](auto& parts) {
    auto end = static_cast<char*>(target);
    for (const Bytes& part : parts) end = std::copy(part.begin(), part.end(), end);
  });
}

ncclResult_t ncclBroadcast(const void* source, void* target, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective(comm, stream, comm->rank == root ? source : target, size_of(count, type),
                    [=](auto& parts) { std::ranges::copy(parts[root], static_cast<char*>(target)); });
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) { return not_imitated(); }
ncclResult_t ncclRecv(void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) { return not_imitated(); }

}  // extern "C"
