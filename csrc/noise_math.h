// From Philox words to noise values z, and from z to the output.
//
// `M` is a platform's maths: the types Float and Bits (scalars on a GPU, vectors on a CPU) and the few
// functions that the hardware computes in its own way.
#pragma once

#include "portable.h"

namespace dx {

enum class Distribution { bernoulli, gaussian, uniform };

template <Distribution D>
constexpr int kElementsPerBlock = D == Distribution::gaussian ? 4 : 8;

// out = x * (gain + gain_z * z) + (shift + shift_z * z). A dropped NaN stays NaN, which loss scaling relies on.
template <class Scalar>
struct Affine {
  Scalar gain, gain_z, shift, shift_z;

  template <class Other>
  DX_INLINE Affine<Other> to() const {
    return {Other(gain), Other(gain_z), Other(shift), Other(shift_z)};
  }

  template <class F>
  DX_INLINE F gain_at(F z) const {
    return z * gain_z + gain;
  }

  template <class F>
  DX_INLINE F shift_at(F z) const {
    return z * shift_z + shift;
  }
};

template <class M>
DX_INLINE typename M::Float uniform(typename M::Bits draw) {
  return M::to_float(draw >> 8) * 0x1p-24f;
}

// -2 ln(count / 2^24) for a count in [1, 2^24]. Hardware logarithms are too coarse near 1, where the root
// that follows magnifies their error.
template <class M>
DX_INLINE typename M::Float radius_squared(typename M::Bits count) {
  using Float = typename M::Float;
  constexpr uint32_t kRootHalf = 0x3F3504F3;
  const auto bits = bit_cast<typename M::Bits>(M::to_float(count)) - kRootHalf;
  const Float octaves = 24.0f - M::to_float(bits >> 23);
  const Float f = bit_cast<Float>((bits & 0x007FFFFFu) + kRootHalf) - 1.0f;
  // A minimax fit of ln(1 + f) / f on [sqrt(1/2) - 1, sqrt(2) - 1], good to 2e-7.
  const Float ratio = horner(f, -0.10359786f, 0.162718571f, -0.171948036f, 0.198947739f, -0.249740107f,
                             0.333350141f, -0.500002376f, 1.0f);
  return octaves * 1.38629436f - 2.0f * f * ratio;
}

// Box-Muller: two standard normal values from two words.
template <class M>
DX_INLINE void gaussian_pair(typename M::Bits radial, typename M::Bits angular, typename M::Float& even,
                             typename M::Float& odd) {
  const auto radius = M::sqrt(radius_squared<M>((radial >> 8) + 1u));
  M::cos_sin_of_turn(angular & 0xFFFFFF00u, even, odd);
  even *= radius;
  odd *= radius;
}

}  // namespace dx
