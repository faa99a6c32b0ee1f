// DropConnect's inner loops: one row of x against a tile of outputs, all in the accumulators' type `S`.
// They multiply by the mask, so that a dropped NaN stays NaN.
#pragma once

#include "../dropconnect_call.h"
#include "mask_reader.h"
#include "panel.h"

namespace dx::DX_ISA {

// `count` consecutive (row, output) pairs, from pair number `first`.
struct Pairs {
  int64_t first, count;
};

template <class S>
DX_INTERLEAVED __attribute__((noinline)) void forward_row(const Connections& call, Pairs pairs, const S* x,
                                                          Panel<S> weights, S* out) {
  using V = typename MathFor<S>::Float;
  const int64_t blocks = call.row_blocks();
  MaskReader<S> mask(call.keys.of_sample(0), call.threshold, uint64_t(pairs.first) * blocks);
  for (int64_t o = 0; o < pairs.count; ++o) {
    const S* weight = weights[o];
    V sums{};
    mask.read(blocks, [&](int64_t i, V z) __attribute__((always_inline)) {
      sums += z * load(weight + i) * load(x + i);
    });
    out[pairs.first + o] = sum_of_lanes<S>(sums) * S(call.gain);
  }
}

template <bool ForX, bool ForWeight, class S>
DX_INTERLEAVED __attribute__((noinline)) void backward_row(const Connections& call, Pairs pairs, const S* grads,
                                                           const S* x, Panel<S> weights, S* x_sum,
                                                           Panel<S> weight_sums) {
  using V = typename MathFor<S>::Float;
  const int64_t blocks = call.row_blocks();
  MaskReader<S> mask(call.keys.of_sample(0), call.threshold, uint64_t(pairs.first) * blocks);
  for (int64_t o = 0; o < pairs.count; ++o) {
    const S *weight = weights[o], grad = grads[o] * S(call.gain);
    S* weight_sum = weight_sums[o];
    mask.read(blocks, [=](int64_t i, V z) __attribute__((always_inline)) {
      const V passed = z * grad;
      if (ForX) store(x_sum + i, load(x_sum + i) + passed * load(weight + i));
      if (ForWeight) store(weight_sum + i, load(weight_sum + i) + passed * load(x + i));
    });
  }
}

}  // namespace dx::DX_ISA
