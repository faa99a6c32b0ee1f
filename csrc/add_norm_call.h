// What the add-and-norm kernels are given. dropout_ext/_ops/add_norm.py says what they compute.
#pragma once

#include "noise_call.h"

namespace dx {

// One value for each column, or no data if the call lacks it.
struct Columns {
  const void* data;
  Dtype dtype;
};

// Both directions. The elements of an input's row are neighbours in memory, but its rows may lie anywhere.
// The dtypes of x and of the normalised output are the sum's, or one 16-bit type beside a float32 sum.
struct AddNormCall {
  // The mask, of Bernoulli noise. `noise.x` is x in forward, and the gradient of the normalised output in backward.
  // `noise.out` is that output in forward, and the sum in backward, which only reads it.
  NoiseCall noise;
  Strided other;  // the residual in forward and the sum's gradient in backward, if there is one
  Dtype x_dtype, sum_dtype, out_dtype;
  Columns weight, bias, x_bias, scale;
  int64_t width;
  bool rms;
  double eps;
};

// Dense, and each may be absent.
struct AddNormGradients {
  const void* x;  // the input, which only the scale's gradient needs
  void *for_x, *for_residual;
  // The first `parameters` of the gradients for weight, bias, x_bias and scale, in the type that sums are taken in.
  void* for_parameters;
  int parameters;
};

}  // namespace dx
