// Lets g++ compile our .cu files unchanged. The real launch code runs, with its device guard and its checks, and its
// call of cudaLaunchKernel becomes a loop over the grid.
#pragma once

#include <cuda_runtime.h>

#include <typeinfo>

#include "machine.h"

#undef __global__
#undef __grid_constant__
#define __global__
#define __grid_constant__

inline thread_local uint3 blockIdx, threadIdx;

template <class Kernel>
cudaError_t launch_on_host(const void* function, unsigned blocks, unsigned threads, void** arguments, size_t shared,
                           void* stream) {
  const cudaError_t status = standin::launch(typeid(Kernel).name(), blocks, threads, arguments, shared, stream);
  if (status != cudaSuccess || !standin_computes) return status;
  standin::enqueue(stream, [=, kernel = *static_cast<Kernel*>(arguments[0])] {
    const auto body = reinterpret_cast<void (*)(Kernel)>(function);
    for (blockIdx.x = standin_first_block; blockIdx.x < blocks; ++blockIdx.x) {
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) body(kernel);
    }
  });
  return cudaSuccess;
}

#define cudaLaunchKernel launch_on_host<Kernel>
