// Streams, events and graphs, and the host's waits for them.
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "imitation.h"

using namespace imitation;
using Clock = std::chrono::steady_clock;

// CUDA's handles point to these types, and leave them undefined.

struct CUgraph_st {
  std::vector<Work> work;
};

struct CUgraphExec_st {
  std::vector<Work> work;
};

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  pid_t thread;
  cudaGraph_t graph;
  bool is_broken = false;
  bool has_ended = false;
};

struct CUstream_st {
  int device;
  Position position;
  std::shared_ptr<Capture> capture;
};

struct CUevent_st {
  int device;
  Position position;
  std::shared_ptr<Capture> capture;
  Clock::time_point time;
};

namespace imitation {
namespace {

// These are never destroyed, since torch still calls at exit.
auto& streams = *new std::list<CUstream_st>;
auto& seen_by_host = *new Position;
cudaStream_t default_streams[kMostDevices];
thread_local cudaStreamCaptureMode capture_mode_of_thread = cudaStreamCaptureModeGlobal;
std::atomic<void (*)()> wait_listener;

cudaStream_t new_stream() {
  auto held = lock();
  return &streams.emplace_back(CUstream_st{current_device()});
}

cudaStream_t resolve(cudaStream_t stream) {
  if (stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread) return stream;
  auto held = lock();
  cudaStream_t& of_device = default_streams[current_device()];
  if (!of_device) of_device = new_stream();
  return of_device;
}

cudaError_t break_capture(Capture& capture) {
  capture.is_broken = true;
  return fail(cudaErrorStreamCaptureUnsupported);
}

void count_wait() {
  counts.waits++;
  if (auto listener = wait_listener.load()) listener();
}

// Returns whether the host had not seen the device get this far.
bool reach(const Position& position) {
  auto held = lock();
  bool is_news = !seen_by_host.covers(position);
  seen_by_host.advance_to(position);
  deliver_copies(position);
  return is_news;
}

// CUDA spins, so the thread looks busy and runs none of Python's signal handlers. This spins for a tenth of the time.
cudaError_t wait_until(const Position& position) {
  RETURN_ON_ERROR(require_no_capture());
  while (position.is_stuck() && !device_fault()) {
    for (auto end = Clock::now() + std::chrono::milliseconds(1); Clock::now() < end;) sched_yield();
    usleep(9000);
  }
  if (reach(position)) count_wait();
  return fail(device_fault());
}

// A poll counts as a wait if it is how the host gets a result. Others are bookkeeping, like the allocator's.
cudaError_t poll(const Position& position) {
  RETURN_ON_ERROR(fail(device_fault()));
  RETURN_ON_ERROR(require_no_capture());
  if (position.is_stuck()) return cudaErrorNotReady;
  if (deliver_copies(position) && reach(position)) count_wait();
  return cudaSuccess;
}

Position position_of(cudaEvent_t event) {
  auto held = lock();
  return event->position;
}

}  // namespace

bool Position::covers(const Position& other) const {
  return std::ranges::all_of(other.work_before, [&](auto& entry) {
    auto own = work_before.find(entry.first);
    return own != work_before.end() && own->second >= entry.second;
  });
}

void Position::advance_to(const Position& other) {
  for (auto [stream, count] : other.work_before) work_before[stream] = std::max(work_before[stream], count);
  if (other.is_stuck()) obstacle = other.obstacle;
}

Position position_of(cudaStream_t stream) {
  auto held = lock();
  return resolve(stream)->position;
}

void obstruct(cudaStream_t stream, const std::atomic<bool>* obstacle) {
  auto held = lock();
  resolve(stream)->position.obstacle = obstacle;
}

cudaError_t submit(cudaStream_t stream, Work work) {
  RETURN_ON_ERROR(enter());
  stream = resolve(stream);
  auto held = lock();
  if (stream->capture) {
    stream->capture->graph->work.push_back(work);
    return stream->capture->is_broken ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
  }
  stream->position.work_before[stream]++;
  if (stream->position.is_stuck()) return cudaSuccess;
  held.unlock();
  work(stream);
  return cudaSuccess;
}

cudaError_t wait_for_stream(cudaStream_t stream) {
  RETURN_ON_ERROR(enter());
  if (auto capture = resolve(stream)->capture) return break_capture(*capture);
  return wait_until(position_of(stream));
}

cudaError_t wait_for_device() {
  Position all;
  auto held = lock();
  for (auto& stream : streams)
    if (stream.device == current_device()) all.advance_to(stream.position);
  held.unlock();
  return wait_until(all);
}

// The rule is that of `cudaThreadExchangeStreamCaptureMode` in CUDA's reference.
cudaError_t require_no_capture() {
  if (capture_mode_of_thread == cudaStreamCaptureModeRelaxed) return cudaSuccess;
  auto held = lock();
  for (auto& stream : streams) {
    if (!stream.capture) continue;
    Capture& capture = *stream.capture;
    bool is_own = capture.thread == gettid() && capture.mode != cudaStreamCaptureModeRelaxed;
    bool binds_all = capture.mode == cudaStreamCaptureModeGlobal && capture_mode_of_thread == capture.mode;
    if (is_own || binds_all) return break_capture(capture);
  }
  return cudaSuccess;
}

}  // namespace imitation

extern "C" {

// For __init__.py and kernels.py

void imitation_listen_to_waits(void (*listener)()) { wait_listener = listener; }

// Counts a kernel of Python's, and returns whether it is to run now. A graph runs it by `replay(number)`.
bool imitation_launch(cudaStream_t stream, void (*replay)(long), long number) {
  counts.kernels++;
  if (resolve(stream)->capture) {
    submit(stream, [=](cudaStream_t) { replay(number); });
    return false;
  }
  bool runs = false;
  submit(stream, [&](cudaStream_t) { runs = true; });
  return runs;
}

// Streams

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  RETURN_ON_ERROR(enter());
  *stream = new_stream();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_stream(stream); }

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  RETURN_ON_ERROR(enter());
  return poll(position_of(stream));
}

cudaError_t cudaDeviceSynchronize() {
  RETURN_ON_ERROR(enter());
  return wait_for_device();
}

// Events

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  RETURN_ON_ERROR(enter());
  *event = new CUevent_st{current_device()};
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) { return cudaEventCreate(event); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  RETURN_ON_ERROR(enter());
  auto held = lock();
  stream = resolve(stream);
  if (event->device != stream->device) return fail(cudaErrorInvalidResourceHandle);
  *event = {event->device, stream->position, stream->capture, Clock::now()};
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->capture ? fail(cudaErrorCapturedEvent) : poll(position_of(event));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return event->capture ? fail(cudaErrorCapturedEvent) : wait_until(position_of(event));
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (start->device != end->device) return fail(cudaErrorInvalidResourceHandle);
  *milliseconds = std::chrono::duration<float, std::milli>(end->time - start->time).count();
  return position_of(end).is_stuck() ? cudaErrorNotReady : cudaSuccess;
}

// A stream that waits for a captured event joins that capture.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  RETURN_ON_ERROR(enter());
  auto held = lock();
  stream = resolve(stream);
  stream->position.advance_to(event->position);
  if (event->capture && !event->capture->has_ended) stream->capture = event->capture;
  return cudaSuccess;
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode_of_thread);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long captures = 0;
  auto held = lock();
  resolve(stream)->capture = std::make_shared<Capture>(Capture{++captures, mode, gettid(), new CUgraph_st});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  auto held = lock();
  auto capture = resolve(stream)->capture;
  if (!capture) return fail(cudaErrorIllegalState);
  capture->has_ended = true;
  for (auto& joined : streams)
    if (joined.capture == capture) joined.capture = nullptr;
  *graph = capture->is_broken ? nullptr : capture->graph;
  return capture->is_broken ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  RETURN_ON_ERROR(enter());
  auto held = lock();
  auto capture = resolve(stream)->capture;
  *status = cudaStreamCaptureStatusNone;
  if (capture) *status = capture->is_broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* graph, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  RETURN_ON_ERROR(cudaStreamIsCapturing(stream, status));
  auto held = lock();
  auto capture = resolve(stream)->capture;
  if (id) *id = capture ? capture->id : 0;
  if (graph) *graph = capture ? capture->graph : nullptr;
  if (dependencies) *dependencies = 0;
  return cudaSuccess;
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  *count = graph->work.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long) {
  *executable = new CUgraphExec_st{graph->work};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  for (auto& work : executable->work) RETURN_ON_ERROR(submit(stream, work));
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}

}  // extern "C"
