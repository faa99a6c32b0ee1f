// The activations that fuse with dropout, and their derivatives. `M` is as in noise_math.h.
#pragma once

#include <type_traits>

#include "portable.h"

namespace dx {

enum class Activation { none, relu, gelu, gelu_tanh, silu };

template <class F>
struct Activated {
  F value, slope;
};

template <class M>
DX_INLINE typename M::Float sigmoid(typename M::Float x) {
  return M::reciprocal(1.0f + M::exp(-x));
}

// The standard normal distribution function, given bell = exp(-x^2 / 2).
template <class M>
DX_INLINE typename M::Float normal_cdf(typename M::Float x, typename M::Float bell) {
  using Float = typename M::Float;
  if constexpr (std::is_same_v<typename M::Scalar, double>) {
    return 0.5 * M::erfc(x * -0.70710678118654752, bell);
  } else {
    // A minimax fit of the tail over the bell, with a relative error below 8e-7 for |x| < 13.5.
    const Float t = M::reciprocal(1.0f + 0.36f * (x < 0.0f ? -x : x));
    const Float tail = bell * t * horner(t, 0.0473445658f, -0.180751646f, 0.182297585f, 0.0256238236f,
                                         0.140057427f, 0.14171067f, 0.143717435f);
    return x < 0.0f ? tail : 1.0f - tail;
  }
}

// A caller uses the value or the slope, and the compiler drops the other.
template <class M, Activation A>
DX_INLINE Activated<typename M::Float> activate(typename M::Float x) {
  using Float = typename M::Float;
  using S = typename M::Scalar;
  const Float zero{}, one = zero + S(1);
  if constexpr (A == Activation::relu) {
    return {x < zero ? zero : x, x <= zero ? zero : one};
  } else if constexpr (A == Activation::gelu) {
    const Float bell = M::exp(S(-0.5) * x * x);
    const Float cdf = normal_cdf<M>(x, bell);
    return {x * cdf, cdf + x * bell * S(0.39894228040143268)};
  } else if constexpr (A == Activation::gelu_tanh) {
    // (1 + tanh u) / 2 is sigmoid(2 u).
    constexpr S linear = S(1.5957691216057308), cubic = S(1.5957691216057308 * 0.044715);
    const Float s = sigmoid<M>(x * (linear + cubic * (x * x)));
    return {x * s, s + x * s * (one - s) * (linear + 3 * cubic * (x * x))};
  } else if constexpr (A == Activation::silu) {
    const Float s = sigmoid<M>(x);
    return {x * s, s + x * s * (one - s)};
  } else {
    return {x, one};
  }
}

// Forward: other + gain * activation(x), where `other` is the residual.
// Backward: other * gain * activation'(x), where `other` is grad_out.
template <class M, Activation A, bool Backward>
DX_INLINE typename M::Float fuse(typename M::Float x, typename M::Float gain, typename M::Float other) {
  const auto activated = activate<M, A>(x);
  if constexpr (Backward) return other * gain * activated.slope;
  else return activated.value * gain + other;
}

}  // namespace dx
