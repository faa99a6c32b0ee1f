// Division by a launch constant, as a multiplication (Granlund and Montgomery 1994). Exact below 2^63.
#pragma once

#include "../portable.h"

namespace dx::cuda {

struct Divisor {
  uint64_t value, multiplier;
  int shift;

  static Divisor of(uint64_t value) {
    int shift = 0;
    while ((uint64_t(1) << shift) < value) ++shift;
    const unsigned __int128 excess = (uint64_t(1) << shift) - value;
    return {value, uint64_t((excess << 64) / value) + 1, shift};
  }

  DX_INLINE uint64_t quotient(uint64_t n) const {
#ifdef __CUDA_ARCH__
    const uint64_t high = __umul64hi(n, multiplier);
#else
    const uint64_t high = uint64_t(static_cast<unsigned __int128>(n) * multiplier >> 64);
#endif
    return (high + n) >> shift;
  }

  DX_INLINE uint64_t remainder(uint64_t n) const { return n - quotient(n) * value; }
};

}  // namespace dx::cuda
