// One launch of the elementwise kernel, as every compiled backend receives it.
#pragma once

#include <type_traits>

#include "activation.h"
#include "noise_math.h"
#include "philox.h"

namespace dx {

enum class Dtype { float32, float64, float16, bfloat16 };

// A sample is `size` consecutive elements, seen as (outer, repeat, inner). Element (o, r, i) takes noise
// value o * inner + i, so repeat = 1 is a full mask.
struct Geometry {
  int64_t samples, size, repeat, inner;
};

// Optional parts of a call with a full Bernoulli mask and one sample. See `fuse`.
struct Fusion {
  const void* bias;  // `width` values added to each row of x
  const void* other;
  int64_t width;
  Activation activation;
  bool backward;

  DX_INLINE bool any() const { return bias || other || activation != Activation::none; }
};

struct NoiseCall {
  const void* x;
  void* out;         // may be x
  int64_t x_stride;  // elements between samples of x; 0 fans one input out
  Dtype dtype;
  Keys keys;
  Distribution distribution;
  uint32_t threshold;  // Bernoulli: z = 0 for a draw below it, else 1
  Affine<double> affine;
  Geometry geometry;
  Fusion fusion;
};

// Calls `body` with `value` as a compile-time constant; `value` is one of `Options`.
template <auto... Options, class Value, class Body>
inline __attribute__((always_inline)) void with_constant(Value value, Body&& body) {
  ((value == Options ? body(std::integral_constant<Value, Options>{}) : void()), ...);
}

template <class Body>
inline __attribute__((always_inline)) void with_distribution(Distribution distribution, Body&& body) {
  with_constant<Distribution::bernoulli, Distribution::gaussian, Distribution::uniform>(distribution, body);
}

// Calls `body(activation, backward)` with constants. Backward without an activation is plain dropout.
template <class Body>
inline __attribute__((always_inline)) void with_fusion(const Fusion& fusion, Body&& body) {
  using A = Activation;
  if (fusion.backward) {
    with_constant<A::relu, A::gelu, A::gelu_tanh, A::silu>(
        fusion.activation, [&](auto activation) { body(activation, std::true_type{}); });
  } else {
    with_constant<A::none, A::relu, A::gelu, A::gelu_tanh, A::silu>(
        fusion.activation, [&](auto activation) { body(activation, std::false_type{}); });
  }
}

// Calls `body` with a value of the element type; the 16-bit types are the platform's own.
template <class Half, class BFloat16, class Body>
inline __attribute__((always_inline)) void with_dtype(Dtype dtype, Body&& body) {
  switch (dtype) {
    case Dtype::float32: return body(float{});
    case Dtype::float64: return body(double{});
    case Dtype::float16: return body(Half{});
    case Dtype::bfloat16: return body(BFloat16{});
  }
}

}  // namespace dx
