// What the CUDA files offer to the binding, which is compiled without nvcc.
#pragma once

#include "../dropconnect_call.h"
#include "../noise_call.h"

namespace dx::cuda {

struct Queue {
  int device;
  uintptr_t stream;
};

void noise(const NoiseCall& call, Queue queue);
void dropconnect(const Connections& call, Partials out, Queue queue);
void dropconnect_backward(const Connections& call, const ConnectionGradients& gradients, Queue queue);

// Throws if the driver is too old for this build, or the build has no code for the card.
void check_device(int device);

}  // namespace dx::cuda
