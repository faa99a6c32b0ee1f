// What the attention kernels are given. dropout_ext/_ops/attention.py says what they compute.
#pragma once

#include "noise_call.h"

namespace dx {

// One head's part of a tensor. Strides are in bytes, and are 0 along a dimension that broadcasts.
struct Matrix {
  char* data;  // null if the call has no such tensor
  int64_t row_stride, column_stride;
  Dtype dtype;

  DX_INLINE char* at(int64_t row, int64_t column = 0) const { return data + row * row_stride + column * column_stride; }
};

struct AttentionCall {
  static constexpr int kMostBatchDimensions = 62;

  // `stats` has two numbers for each query: its highest score, and 1 / sum(exp(score - highest)).
  // `exact_out` is the output in the type of the sums, which is what backward reads. Forward may go without it.
  enum Operand { query, k, v, mask, out, stats, exact_out, grad_out, grad_query, grad_k, grad_v, grad_mask, kOperands };
  static constexpr DX_INLINE bool is_grouped(int operand) {
    return operand == k || operand == v || operand == grad_k || operand == grad_v;
  }

  Matrix first_head[kOperands];
  // The dimensions before the last two, of which there is at least one. The last of them counts heads.
  int batch_rank;
  int64_t batch_sizes[kMostBatchDimensions], batch_strides[kMostBatchDimensions][kOperands];

  int64_t heads;             // of the queries, over all batch dimensions
  int64_t heads_per_sample;  // each sample has its own key, and counts its mask's index from 0
  int64_t group;             // query heads that share one head of k and v
  int64_t queries, keys, width, value_width;
  bool causal, mask_is_boolean;
  double scale;

  Keys dropout_keys;
  uint32_t threshold;  // a weight is dropped if its draw is below this
  double gain;         // for the weights that are kept
};

}  // namespace dx
