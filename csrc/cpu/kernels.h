// The entry points that are compiled once for each instruction set.
#pragma once

#include "../noise_call.h"

namespace dx {

struct CpuKernels {
  void (*noise)(const NoiseCall& call, int threads);
};

}  // namespace dx
