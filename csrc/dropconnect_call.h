// One launch of a DropConnect kernel, as every compiled backend receives it.
//
// Row n of x has its own mask for each output o: `row_blocks` Philox blocks from block (n * out + o) * row_blocks.
// The bias is column `in` of the weight, and x has a 1 there.
#pragma once

#include "noise_call.h"

namespace dx {

// Forward reads x and the weight. Backward reads x for the parameters' gradients, and the weight for that of x.
struct Connections {
  const void *x, *weight, *bias;  // dense: (rows, in), (out, in) and (out)
  Dtype dtype;
  Keys keys;
  uint32_t threshold;  // a connection is dropped for a draw below it
  double gain;
  int64_t rows, in, out;

  DX_INLINE int64_t row_blocks() const { return in / 8 + 1; }
};

// A result in the accumulators' type, as `slices` dense terms that the caller adds up. The CPU writes one.
struct Partials {
  void* data;  // null if the result is not wanted
  int64_t slices;
};

struct ConnectionGradients {
  const void* grad_out;
  Partials x, weight, bias;  // the last two come together, in equally many slices
};

}  // namespace dx
