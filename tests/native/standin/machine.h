// The state of the pretend GPUs, which runtime.cpp and driver.cpp share. Their memory is the host's.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <functional>
#include <optional>
#include <vector>

using Work = std::function<void()>;

// CUDA's headers declare these as opaque types. A graph is the list of the work that was queued during its capture.
struct CUgraph_st {
  std::vector<Work> nodes;
  std::vector<CUstream_st*> streams;
  unsigned long long id;
};

// Work runs as soon as it is queued. Only the clock, which events and waits read, runs ahead.
struct CUstream_st {
  int device;
  CUgraph_st* capture = nullptr;
  double busy_until = 0;
};

// Python reads and sets these through ctypes.
extern "C" {
extern long standin_launches, standin_copies, standin_waits;
extern long standin_computes;     // 0 makes every launch do nothing
extern long standin_first_block;  // our CUDA kernels skip the blocks before this one
extern void (*standin_on_launch)(const char* name, int device, void* stream);
extern void (*standin_on_driver_launch)(void* function, void* stream, unsigned x, unsigned y, unsigned z,
                                        void** values);
}

namespace standin {

constexpr int kPinned = -1;  // in place of a device
constexpr int kVersion = 13020, kRegisters = 32;

extern thread_local int current_device;

int device_count();
int attribute(int which);
double now();

// Sets the thread's last error.
cudaError_t fail(cudaError_t error);
cudaError_t last_error(bool clears);

CUstream_st& stream_of(void* handle);
CUstream_st& default_stream(int device);

cudaError_t allocate(void** pointer, size_t size, int device);
void release(void* pointer);
// None for ordinary host memory.
std::optional<int> device_holding(const void* pointer);

// Runs the work now, or at each replay if the stream is being captured.
void enqueue(void* stream, Work work);
void wait_until(double time);
// Checks a launch against CUDA's limits and its stream's device, and counts it.
cudaError_t launch(const char* name, dim3 grid, dim3 block, void** arguments, size_t shared, void* stream);

}  // namespace standin

// Defines a function that succeeds and does nothing, whatever its declared arguments are.
#define NOTHING(name) \
  extern "C" int nothing_##name() __asm__(#name); \
  int nothing_##name() { return 0; }
