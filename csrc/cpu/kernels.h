// The entry points that are compiled once for each instruction set.
#pragma once

#include "../dropconnect_call.h"
#include "../noise_call.h"
#include "../softmax_call.h"

namespace dx {

struct CpuKernels {
  void (*noise)(const NoiseCall& call, int threads);
  void (*dropconnect)(const Connections& call, Partials out, int threads);
  void (*dropconnect_backward)(const Connections& call, const ConnectionGradients& gradients, int threads);
  void (*softmax_moments)(const SoftmaxCall& call, int threads);
};

}  // namespace dx
