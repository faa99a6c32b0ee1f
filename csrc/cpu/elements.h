// Each element type's vector, how it is loaded and stored, and its maths (the `M` of the shared headers).
#pragma once

#include <type_traits>

#include "simd.h"

namespace dx::DX_ISA {

struct FloatMath {
  using Scalar = float;
  using Float = F32;
  using Bits = U32;
  static constexpr int kWidth = kLanes;

  static DX_INLINE F32 from_floats(const float* values) { return load_as<F32>(values); }
  static DX_INLINE F32 to_float(U32 below_2_31) { return __builtin_convertvector(I32(below_2_31), F32); }
  static DX_INLINE F32 sqrt(F32 x) { return DX_ISA::sqrt(x); }
  static DX_INLINE F32 reciprocal(F32 x) { return 1.0f / x; }

  // Good to 2e-7. Exactly 0 below -87.7 and infinite above 88.4, so that a saturated sigmoid is exact.
  static DX_INLINE F32 exp(F32 x) {
    const F32 lowest = F32{} - 88.0f, highest = F32{} + 89.0f;
    x = lowest > x ? lowest : x;
    x = highest < x ? highest : x;
    constexpr float kRound = 0x1.8p23f + 127;  // leaves the biased exponent in the low bits
    const F32 rounded = x * 1.44269504f + kRound, n = rounded - kRound;
    const F32 r = x - n * 0.693359375f + n * 2.12194440e-4f;
    return horner(r, 0.00837938345f, 0.0418994479f, 0.166663591f, 0.499991346f, 1.0f, 1.0f) * F32(U32(rounded) << 23);
  }

  // The angle is turn / 2^32 of a circle. Half a turn is split off, since it only flips both signs.
  static DX_INLINE void cos_sin_of_turn(U32 turn, F32& cos, F32& sin) {
    const U32 flip = (turn + 0x40000000u) & 0x80000000u;
    const F32 t = __builtin_convertvector(I32(turn ^ flip), F32) * 0x1p-32f, square = t * t;
    // Minimax fits for |t| <= 1/4, good to 5e-8.
    cos = F32(U32(horner(square, 56.2423804f, -85.2403305f, 64.9345906f, -19.7391714f, 0.999999953f)) ^ flip);
    sin = F32(U32(t * horner(square, 39.7109181f, -76.5749923f, 81.6022312f, -41.3416775f, 6.28318527f)) ^ flip);
  }
};

struct DoubleMath {
  using Scalar = double;
  using Float = F64;
  static constexpr int kWidth = kLanes / 2;

  static DX_INLINE F64 from_floats(const float* values) {
    F64 wide{};
    DX_UNROLL
    for (int lane = 0; lane < kWidth; ++lane) wide[lane] = values[lane];
    return wide;
  }
  static DX_INLINE F64 reciprocal(F64 x) { return 1.0 / x; }
  static DX_INLINE F64 exp(F64 x) {
    for (int lane = 0; lane < kWidth; ++lane) x[lane] = __builtin_exp(x[lane]);
    return x;
  }
  static DX_INLINE F64 erfc(F64 x) {
    for (int lane = 0; lane < kWidth; ++lane) x[lane] = __builtin_erfc(x[lane]);
    return x;
  }
};

struct Half {
  uint16_t bits;
};

struct BFloat16 {
  uint16_t bits;
};

template <class T>
using MathFor = std::conditional_t<std::is_same_v<T, double>, DoubleMath, FloatMath>;

DX_INLINE F32 load(const float* from) { return load_as<F32>(from); }
DX_INLINE F64 load(const double* from) { return load_as<F64>(from); }
DX_INLINE F32 load(const Half* from) { return from_half(load_as<U16>(from)); }
DX_INLINE F32 load(const BFloat16* from) { return F32(widen(load_as<U16>(from)) << 16); }

DX_INLINE void store(float* to, F32 v) { store_as(to, v); }
DX_INLINE void store(double* to, F64 v) { store_as(to, v); }
DX_INLINE void store(Half* to, F32 v) { store_as(to, to_half(v)); }

// Rounds to nearest even. A NaN that came from a bfloat16 or from the hardware has a low half of zero, so the
// addition cannot carry out of it. Any other NaN has to pass through `with_plain_nan` first.
DX_INLINE F32 with_plain_nan(F32 v) { return v == v ? v : F32{} + __builtin_nanf(""); }
DX_INLINE TwoU16 to_bfloat16(F32 first, F32 second) {
  const auto rounded = [](U32 v) __attribute__((always_inline)) { return v + 0x7FFFu + (v >> 16 & 1u); };
  return high_halves(rounded(U32(first)), rounded(U32(second)));
}
DX_INLINE void store(BFloat16* to, F32 v) {
  const TwoU16 twice = to_bfloat16(v, v);
  __builtin_memcpy(to, &twice, sizeof(U16));
}

template <class T, class V>
DX_INLINE void store_two(T* to, V first, V second) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    store_as(to, to_bfloat16(first, second));
  } else {
    store(to, first);
    store(to + MathFor<T>::kWidth, second);
  }
}

// Repeats the first `period` values until there are `count`, by doubling, so that a short period is no slower.
template <class T>
DX_INLINE void repeat_start(T* values, int64_t period, int64_t count) {
  for (int64_t done = period; done < count; done *= 2) {
    __builtin_memcpy(values + done, values, lesser(done, count - done) * sizeof(T));
  }
}

// The first `count` elements of a vector, touching no byte beyond them.
template <class T>
DX_INLINE auto load_part(const T* from, int64_t count) {
  T padded[MathFor<T>::kWidth] = {};
  __builtin_memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T, class V>
DX_INLINE void store_part(T* to, V v, int64_t count) {
  T padded[MathFor<T>::kWidth];
  store(padded, v);
  __builtin_memcpy(to, padded, count * sizeof(T));
}

// Copies elements, to the same type or between float and a 16-bit type.
template <class From, class To>
DX_INLINE void convert(const From* from, To* to, int64_t count) {
  if constexpr (std::is_same_v<From, To>) {
    __builtin_memcpy(to, from, count * sizeof(To));
  } else {
    const auto storable = [](F32 v) { return std::is_same_v<To, BFloat16> ? with_plain_nan(v) : v; };
    int64_t i = 0;
    for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
      store_two(to + i, storable(load(from + i)), storable(load(from + i + kLanes)));
    }
    for (; i < count; i += kLanes) {
      const int64_t rest = lesser(count - i, int64_t(kLanes));
      store_part(to + i, storable(load_part(from + i, rest)), rest);
    }
  }
}

}  // namespace dx::DX_ISA
