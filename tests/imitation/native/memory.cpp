// Device memory and its limit, pinned memory, and copies.
//
// A copy to pinned memory is held back until the host has waited for it, so code that reads too early
// gets stale bytes every time, where on a GPU it would get them now and then.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <list>
#include <vector>

#include "imitation.h"

namespace imitation {
namespace {

struct Block {
  size_t size;
  cudaMemoryType type;
  int device;
};

struct CopyInFlight {
  Position position;
  void* target;
  std::vector<char> bytes;
};

// These are never destroyed, since torch still frees memory at exit.
auto& blocks = *new std::map<const char*, Block>;
auto& copies_in_flight = *new std::list<CopyInFlight>;
long capacity = 80L << 30;
long in_use[kMostDevices];

Block block_at(const void* address) {
  auto held = lock();
  auto byte = static_cast<const char*>(address);
  auto after = blocks.upper_bound(byte);
  if (after != blocks.begin()) {
    auto& [start, block] = *std::prev(after);
    if (byte < start + block.size) return block;
  }
  return {0, cudaMemoryTypeUnregistered, 0};
}

void add_block(void* address, size_t size, cudaMemoryType type) {
  auto held = lock();
  blocks[static_cast<char*>(address)] = {size, type, current_device()};
  if (type == cudaMemoryTypeHost) counts.pinned_bytes += size;
}

// Pages that are never written to cost nothing, so a test may fill a large device.
cudaError_t allocate(void** address, size_t size, cudaMemoryType type) {
  RETURN_ON_ERROR(enter());
  RETURN_ON_ERROR(require_no_capture());
  *address = nullptr;
  if (size == 0) return cudaSuccess;
  if (type == cudaMemoryTypeDevice && !take_device_memory(current_device(), size))
    return fail(cudaErrorMemoryAllocation);
  *address = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  add_block(*address, size, type);
  return cudaSuccess;
}

// As in CUDA, this waits for all of the device's work.
cudaError_t remove_block(void* address) {
  RETURN_ON_ERROR(enter());
  if (!address) return cudaSuccess;
  RETURN_ON_ERROR(wait_for_device());
  auto held = lock();
  Block block = block_at(address);
  if (block.type == cudaMemoryTypeDevice) return_device_memory(block.device, block.size);
  if (block.type == cudaMemoryTypeHost) counts.pinned_bytes -= block.size;
  copies_in_flight.remove_if([&](CopyInFlight& copy) {
    return copy.target >= address && copy.target < static_cast<char*>(address) + block.size;
  });
  return blocks.erase(static_cast<char*>(address)) ? cudaSuccess : fail(cudaErrorInvalidValue);
}

cudaError_t release(void* address) {
  if (is_forked_child()) return fail(cudaErrorInitializationError);
  size_t size = block_at(address).size;
  RETURN_ON_ERROR(remove_block(address));
  munmap(address, size);
  return cudaSuccess;
}

}  // namespace

bool take_device_memory(int device, long bytes) {
  auto held = lock();
  if (in_use[device] + bytes > capacity) return false;
  in_use[device] += bytes;
  counts.device_bytes += bytes;
  return true;
}

void return_device_memory(int device, long bytes) {
  auto held = lock();
  in_use[device] -= bytes;
  counts.device_bytes -= bytes;
}

bool deliver_copies(const Position& position) {
  auto held = lock();
  return copies_in_flight.remove_if([&](CopyInFlight& copy) {
    if (!position.covers(copy.position)) return false;
    std::copy(copy.bytes.begin(), copy.bytes.end(), static_cast<char*>(copy.target));
    return true;
  });
}

}  // namespace imitation

using namespace imitation;

extern "C" {

long imitation_set_capacity(long bytes) {
  std::swap(capacity, bytes);
  return bytes;
}

cudaError_t cudaMalloc(void** address, size_t size) { return allocate(address, size, cudaMemoryTypeDevice); }
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) { return allocate(address, size, cudaMemoryTypeHost); }
cudaError_t cudaFree(void* address) { return release(address); }
cudaError_t cudaFreeHost(void* address) { return release(address); }
cudaError_t cudaHostUnregister(void* address) { return remove_block(address); }

cudaError_t cudaHostRegister(void* address, size_t size, unsigned) {
  RETURN_ON_ERROR(enter());
  RETURN_ON_ERROR(require_no_capture());
  if (block_at(address).size) return fail(cudaErrorHostMemoryAlreadyRegistered);
  add_block(address, size, cudaMemoryTypeHost);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  RETURN_ON_ERROR(enter());
  *free = std::max(0L, capacity - in_use[current_device()]);
  *total = capacity;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  if (is_forked_child()) return fail(cudaErrorInitializationError);
  Block block = block_at(address);
  *attributes = {};
  attributes->type = block.type;
  attributes->device = block.device;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, cudaMemcpyKind, cudaStream_t stream) {
  RETURN_ON_ERROR(enter());
  cudaMemoryType from = block_at(source).type;
  cudaMemoryType to = block_at(target).type;
  RETURN_ON_ERROR(submit(stream, [=](cudaStream_t running_on) {
    auto bytes = static_cast<const char*>(source);
    if (to == cudaMemoryTypeHost) {
      auto held = lock();
      copies_in_flight.push_back({position_of(running_on), target, {bytes, bytes + size}});
      return;
    }
    if (from == cudaMemoryTypeHost) deliver_copies(position_of(running_on));  // the device sees its own writes
    memmove(target, source, size);
  }));
  if (to != cudaMemoryTypeUnregistered) return cudaSuccess;
  // A copy to pageable memory returns only when it is done, whatever its name says.
  counts.bytes_to_pageable += size;
  return wait_for_stream(stream);
}

cudaError_t cudaMemcpyPeerAsync(void* target, int, const void* source, int, size_t size, cudaStream_t stream) {
  return cudaMemcpyAsync(target, source, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void* target, int value, size_t size, cudaStream_t stream) {
  return submit(stream, [=](cudaStream_t) { memset(target, value, size); });
}

}  // extern "C"
