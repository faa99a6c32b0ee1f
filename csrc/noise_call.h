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

// Where a mask lies in a larger one. Its value i is value `first + i` of the larger mask, plus each cut's `skip` for
// every whole `span` of values before i.
struct Window {
  static constexpr int kMostCuts = 3;
  struct Cut {
    int64_t span, skip;
  };

  bool given;
  int64_t first;
  Cut cuts[kMostCuts];
};

// An input of any strides, with its elements counted in the order of the output's memory.
struct Strided {
  static constexpr int kMostDimensions = 62;  // each has at least two elements

  const void* data;
  Dtype dtype;
  int64_t sample_stride;  // 0 fans one input out to all samples
  int rank;
  int64_t sizes[kMostDimensions], strides[kMostDimensions];  // of one sample, innermost first

  DX_INLINE bool is_dense(Dtype wanted) const { return rank == 1 && strides[0] == 1 && dtype == wanted; }
};

// Optional parts of a call with a full Bernoulli mask and one sample. See `fuse`.
struct Fusion {
  const void* bias;  // `width` values of the dtype of x, added to each of its rows
  int64_t width;
  Activation activation;
  bool backward;
  Strided other;

  DX_INLINE bool any() const { return bias || other.data || activation != Activation::none; }
};

struct NoiseCall {
  void* out;  // dense, and may be x
  Dtype dtype;
  Keys keys;
  Distribution distribution;
  uint32_t threshold;  // Bernoulli: z = 0 for a draw below it, else 1
  Affine<double> affine;
  Geometry geometry;
  Window window;
  Strided x;
  Fusion fusion;

  // Whether all inputs are laid out and typed as the output is.
  DX_INLINE bool is_dense() const { return x.is_dense(dtype) && (!fusion.other.data || fusion.other.is_dense(dtype)); }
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
