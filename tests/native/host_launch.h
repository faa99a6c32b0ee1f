// Stands in for the CUDA runtime (see csrc/cuda/launch.cuh): runs every thread of the grid on the host.
// The variable FIRST_BLOCK skips the blocks before it, so that a test can visit just the end of a huge grid.
#pragma once

#include <cstdlib>

namespace dx::cuda {

template <class Kernel>
void start(const Kernel& kernel, uint32_t blocks, Queue) {
  const char* first = std::getenv("FIRST_BLOCK");
  for (uint32_t block = first ? uint32_t(std::atoll(first)) : 0; block < blocks; ++block) {
    for (uint32_t thread = 0; thread < Kernel::kThreads; ++thread) kernel(block, thread);
  }
}

template <class Kernel>
void check_runs_on(int) {}

}  // namespace dx::cuda
