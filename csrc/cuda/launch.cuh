// Starts a kernel: a struct with kThreads and operator()(block, thread). Threads share nothing, so the tests'
// stand-in runtime can run them one by one.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "kernels.h"

namespace dx::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

// The current device belongs to the thread and is shared with PyTorch, so it is put back.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_;
};

// No __launch_bounds__: with them the assembler either spills or takes half as many registers again.
template <class Kernel>
__global__ void run(const __grid_constant__ Kernel kernel) {
  kernel(blockIdx.x, threadIdx.x);
}

template <class Kernel>
void launch(const Kernel& kernel, int64_t blocks, Queue queue) {
  if (blocks > INT32_MAX) {
    throw std::length_error("the call needs " + std::to_string(blocks) + " thread blocks; the limit is 2^31 - 1");
  }
  const DeviceGuard guard(queue.device);
  void* arguments[] = {const_cast<Kernel*>(&kernel)};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(run<Kernel>), uint32_t(blocks), Kernel::kThreads, arguments, 0,
                         reinterpret_cast<cudaStream_t>(queue.stream)));
}

template <class Kernel>
void check_runs_on(int device) {
  const DeviceGuard guard(device);
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(run<Kernel>)));
}

}  // namespace dx::cuda
