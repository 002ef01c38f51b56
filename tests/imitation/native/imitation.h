// What the parts of the imitation share. Device memory is host memory, and work is done as it is submitted.
#pragma once

#include <cuda_runtime_api.h>

#include <atomic>
#include <functional>
#include <map>
#include <mutex>

namespace imitation {

constexpr int kMostDevices = 8;

// The order is that of `Counts` in __init__.py.
struct Counts {
  std::atomic<long> kernels, waits, communicators, collectives, pinned_bytes, device_bytes, bytes_to_pageable;
};
extern Counts counts;

// Guards every table. It is never held while work runs, or while Python is called.
std::unique_lock<std::recursive_mutex> lock();

// Devices (devices.cpp)

int current_device();
bool has_context(int device);
// Call it first in all that needs a context: as in CUDA, it makes one on the thread's device.
cudaError_t enter();
// Returns the error, and keeps it for `cudaGetLastError`.
cudaError_t fail(cudaError_t error);
cudaError_t device_fault();
bool is_forked_child();

#define RETURN_ON_ERROR(call) \
  if (cudaError_t error = (call)) return error

// Streams (streams.cpp)

// A place in the order of the device's work: how much of each stream's work lies before it.
struct Position {
  std::map<cudaStream_t, long> work_before;
  // Set behind a collective that cannot end. The flag falls when its communicator is aborted.
  const std::atomic<bool>* obstacle = nullptr;

  bool is_stuck() const { return obstacle && *obstacle; }
  bool covers(const Position& other) const;
  void advance_to(const Position& other);
};

// Does the work now, or records it if the stream is being captured, or drops it if the stream is stuck.
// The work is given the stream that it runs on, which for a graph is that of the launch.
using Work = std::function<void(cudaStream_t)>;
cudaError_t submit(cudaStream_t stream, Work work);
Position position_of(cudaStream_t stream);
void obstruct(cudaStream_t stream, const std::atomic<bool>* obstacle);
cudaError_t wait_for_stream(cudaStream_t stream);
cudaError_t wait_for_device();
// For the calls that CUDA forbids during a capture, even in other threads. It breaks that capture.
cudaError_t require_no_capture();

// Memory (memory.cpp)

bool take_device_memory(int device, long bytes);
void return_device_memory(int device, long bytes);
// Writes the copies to pinned memory that lie before `position`. Returns whether there were any.
bool deliver_copies(const Position& position);

}  // namespace imitation
