// The entry points that are compiled once for each instruction set.
#pragma once

#include "../add_norm_call.h"
#include "../attention_call.h"
#include "../dropconnect_call.h"
#include "../noise_call.h"
#include "../softmax_call.h"

namespace dx {

struct CpuKernels {
  void (*noise)(const NoiseCall& call, int threads);
  void (*add_norm)(const AddNormCall& call, void* sum, int threads);
  void (*add_norm_backward)(const AddNormCall& call, const AddNormGradients& gradients, int threads);
  void (*dropconnect)(const Connections& call, Partials out, int threads);
  void (*dropconnect_backward)(const Connections& call, const ConnectionGradients& gradients, int threads);
  void (*softmax_moments)(const SoftmaxCall& call, int threads);
  void (*softmax_summary)(const SummaryCall& call, int threads);
  void (*attention)(const AttentionCall& call, int threads);
  void (*attention_backward)(const AttentionCall& call, int threads);
};

}  // namespace dx
