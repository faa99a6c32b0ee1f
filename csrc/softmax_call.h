// What the two kernels for Monte Carlo statistics are given. dropout_ext/_ops/softmax_moments.py describes them.
#pragma once

#include "portable.h"

namespace dx {

// The running sums, which are dense.
struct SoftmaxSums {
  int64_t outer, classes, inner;
  float* origin;
  double *sums, *squares, *entropy;
  int32_t* votes;
};

struct SoftmaxCall : SoftmaxSums {
  const float* logits;
  int64_t samples, strides[4];
  bool first;  // the sums hold nothing yet, and sample 0 becomes the origin
};

struct SummaryCall : SoftmaxSums {
  int64_t samples;
  float *mean, *std, *scores;
  bool classes_last;  // in the memory of the mean and the deviation
};

}  // namespace dx
