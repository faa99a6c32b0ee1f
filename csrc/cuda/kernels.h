// What the CUDA files offer to the binding, which is compiled without nvcc.
#pragma once

#include "../noise_call.h"

namespace dx::cuda {

struct Queue {
  int device;
  uintptr_t stream;
};

void noise(const NoiseCall& call, Queue queue);

// Throws if the driver is too old for this build, or the build has no code for the card.
void check_device(int device);

}  // namespace dx::cuda
