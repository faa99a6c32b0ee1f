// Stands in for the CUDA runtime (see csrc/cuda/launch.cuh): runs every thread of the grid on the host.
// The stream argument is the first block to run, so that a test can visit just the end of a huge grid.
#pragma once

namespace dx::cuda {

template <class Kernel>
void start(const Kernel& kernel, uint32_t blocks, Queue queue) {
  for (uint32_t block = uint32_t(queue.stream); block < blocks; ++block) {
    for (uint32_t thread = 0; thread < Kernel::kThreads; ++thread) kernel(block, thread);
  }
}

template <class Kernel>
void check_runs_on(int) {}

}  // namespace dx::cuda
