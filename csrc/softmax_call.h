// What the softmax-and-moments kernel is given. dropout_ext/_ops/softmax_moments.py says what it computes.
#pragma once

#include "portable.h"

namespace dx {

struct SoftmaxCall {
  const float* logits;
  int64_t samples, outer, classes, inner;
  int64_t strides[4];  // of the logits; all else is dense
  bool first;          // sample 0 becomes the origin
  float* origin;
  double *sums, *squares, *entropy;
  int32_t* votes;
};

}  // namespace dx
