// Devices, contexts and errors, in the runtime, the driver and NVML.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "imitation.h"

namespace imitation {

Counts counts;

namespace {

constexpr int kDevicesOfTheHost = 4;
constexpr int kCudaVersion = 13000;
constexpr int kNotSupportedByDriver = 801;
constexpr int kNotSupportedByNvml = 3;
constexpr char kName[] = "Imitated GPU";

thread_local int device_of_thread = 0;
thread_local std::vector<int> pushed_devices;
thread_local cudaError_t last_error = cudaSuccess;
std::atomic<bool> contexts[kMostDevices];
std::atomic<pid_t> process_that_started_cuda;
std::atomic<cudaError_t> fault;

cudaError_t start_driver() {
  pid_t nobody = 0;
  process_that_started_cuda.compare_exchange_strong(nobody, getpid());
  return is_forked_child() ? fail(cudaErrorInitializationError) : cudaSuccess;
}

int visible_devices() {
  const char* setting = getenv("CUDA_VISIBLE_DEVICES");
  if (!setting) return kDevicesOfTheHost;
  std::istringstream names(setting);
  int count = 0;
  for (std::string name; getline(names, name, ',') && isdigit(name[0]) && stoi(name) < kDevicesOfTheHost;) count++;
  return count;
}

int unsupported_driver_call() { return kNotSupportedByDriver; }

}  // namespace

std::unique_lock<std::recursive_mutex> lock() {
  static auto* mutex = new std::recursive_mutex;  // never destroyed, since torch still calls at exit
  return std::unique_lock(*mutex);
}

int current_device() { return device_of_thread; }
bool has_context(int device) { return contexts[device]; }
cudaError_t device_fault() { return fault; }
bool is_forked_child() { return process_that_started_cuda && process_that_started_cuda != getpid(); }

cudaError_t fail(cudaError_t error) {
  if (error) last_error = error;
  return error;
}

cudaError_t enter() {
  RETURN_ON_ERROR(start_driver());
  contexts[device_of_thread] = true;
  return fail(fault);
}

}  // namespace imitation

using namespace imitation;

extern "C" {

// For __init__.py

Counts* imitation_counts() { return &counts; }
bool imitation_has_context(int device) { return has_context(device); }
void imitation_break_device(cudaError_t error) { fault = error; }

// The runtime

cudaError_t cudaGetDeviceCount(int* count) {
  RETURN_ON_ERROR(start_driver());
  *count = visible_devices();
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}

cudaError_t cudaGetDevice(int* device) {
  *device = device_of_thread;
  return start_driver();
}

// Since CUDA 12, this makes a context.
cudaError_t cudaSetDevice(int device) {
  RETURN_ON_ERROR(start_driver());
  if (device < 0 || device >= visible_devices()) return fail(cudaErrorInvalidDevice);
  device_of_thread = device;
  contexts[device] = true;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = kCudaVersion;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  strcpy(properties->name, kName);
  properties->major = 9;
  properties->pciBusID = device;
  properties->totalGlobalMem = 80L << 30;
  properties->multiProcessorCount = 132;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) {
  *can = false;
  return cudaSuccess;
}

// Machine code cannot run here. An operator that kernels.py has missed must fail, and not do nothing.
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return fail(cudaErrorNoKernelImageForDevice);
}
cudaError_t __cudaLaunchKernel() { return fail(cudaErrorNoKernelImageForDevice); }

// The driver. Its calls return 0 for success.

int cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = has_context(device);
  return 0;
}

int cuCtxGetCurrent(void** context) {
  *context = has_context(device_of_thread) ? &contexts[device_of_thread] : nullptr;
  return 0;
}

int cuDeviceGet(int* device, int index) {
  *device = index;
  return start_driver();
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  contexts[device] = true;
  *context = &contexts[device];
  return 0;
}

int cuDevicePrimaryCtxRelease_v2(int) { return 0; }

int cuCtxPushCurrent_v2(std::atomic<bool>* context) {
  pushed_devices.push_back(std::exchange(device_of_thread, context - contexts));
  return 0;
}

int cuCtxPopCurrent_v2(void** context) {
  *context = &contexts[std::exchange(device_of_thread, pushed_devices.back())];
  pushed_devices.pop_back();
  return 0;
}

// These do what the runtime's calls do, but leave no error for `cudaGetLastError`.

int cuMemHostRegister_v2(void* address, size_t size, unsigned flags) {
  cudaError_t before = last_error;
  cudaError_t error = cudaHostRegister(address, size, flags);
  last_error = before;
  return error;
}

int cuMemHostUnregister(void* address) {
  cudaError_t before = last_error;
  cudaError_t error = cudaHostUnregister(address);
  last_error = before;
  return error;
}

int cuThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) { return cudaThreadExchangeStreamCaptureMode(mode); }

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = reinterpret_cast<void*>(unsupported_driver_call);
  if (!strcmp(name, "cuDevicePrimaryCtxGetState")) *function = reinterpret_cast<void*>(cuDevicePrimaryCtxGetState);
  if (!strcmp(name, "cuCtxGetCurrent")) *function = reinterpret_cast<void*>(cuCtxGetCurrent);
  if (result) *result = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// NVML, as far as torch and Ray need it to count devices and to word an out-of-memory error.

int nvmlInit_v2() { return 0; }
int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType() { return kNotSupportedByNvml; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return kNotSupportedByNvml; }
int nvmlSystemGetCudaDriverVersion_v2(int* version) { return cudaDriverGetVersion(version); }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = kDevicesOfTheHost;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned device, void** handle) {
  *handle = &contexts[device];
  return 0;
}

int nvmlDeviceGetHandleByPciBusId_v2(const char*, void** handle) { return nvmlDeviceGetHandleByIndex_v2(0, handle); }

int nvmlDeviceGetName(void*, char* name, unsigned length) {
  snprintf(name, length, "%s", kName);
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses(void*, unsigned* count, void*) {
  *count = 0;
  return 0;
}

}  // extern "C"
