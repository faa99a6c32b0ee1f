// What the CUDA files offer to the binding, which is compiled without nvcc.
#pragma once

#include "../dropconnect_call.h"
#include "../noise_call.h"

namespace dx::cuda {

struct Queue {
  int device;
  uintptr_t stream;
};

struct FoldInCall {
  const uint64_t *keys, *each_n;  // without `each_n`, all keys take `n`
  uint64_t n;
  uint64_t* out;
  int64_t count;
};

void noise(const NoiseCall& call, Queue queue);
void fold_in(const FoldInCall& call, Queue queue);
void dropconnect(const Connections& call, Partials out, Queue queue);
void dropconnect_backward(const Connections& call, const ConnectionGradients& gradients, Queue queue);

// Throws if the driver is too old for this build, or the build has no code for the card.
void check_device(int device);

}  // namespace dx::cuda
