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

  // Good to 3e-16. Exactly 0 below -708.8 and infinite above 709.5, so that a saturated sigmoid is exact.
  static DX_INLINE F64 exp(F64 x) {
    const F64 lowest = F64{} - 709.0, highest = F64{} + 710.0;
    x = lowest > x ? lowest : x;
    x = highest < x ? highest : x;
    constexpr double kRound = 0x1.8p52 + 1023;  // leaves the biased exponent in the low bits
    const F64 rounded = x * 1.4426950408889634 + kRound, n = rounded - kRound;
    const F64 r = x - n * 0.693147180369123816490 - n * 1.90821492927058770002e-10;
    // Taylor's series, to the power 13.
    double factorial = 6227020800;
    F64 sum = F64{} + 1 / factorial;
    DX_UNROLL
    for (int power = 13; power > 0; --power) sum = sum * r + 1 / (factorial /= power);
    return sum * F64(U64(rounded) << 52);
  }

  // Given bell = exp(-x^2). A Chebyshev fit of the tail over the bell, with a relative error below 2e-15.
  static DX_INLINE F64 erfc(F64 x, F64 bell) {
    constexpr double kTerms[] = {
        1.9860046213777094e-11, 3.0140315157436664e-10, -1.8056061492473584e-10, -3.8163851917190945e-09,
        7.955304769237317e-11, 3.062640513773187e-08, 1.858538071376256e-08, -2.1090510064839227e-07,
        -3.5587254786027525e-07, 1.1730894595205767e-06, 4.715155967402764e-06, -9.085474539335742e-07,
        -4.420318895616758e-05, -0.00011376324412131493, 7.023971404404158e-05, 0.001528013927356252,
        0.00659251333528659, 0.0190953787258951, 0.04350273430997378, 0.08271289696958106, 0.13521345782830899,
        0.19330217556630763, 0.2441371822702205, 0.27399891525012277};
    const F64 t = 1.0 / (1.0 + 0.25 * (x < 0.0 ? -x : x)), u = 2.0 * t - 1.0, square = u * u;
    // Even and odd powers apart, which halves the chain of dependent steps.
    F64 even{}, odd{};
    DX_UNROLL
    for (int i = 0; i < 24; i += 2) odd = odd * square + kTerms[i], even = even * square + kTerms[i + 1];
    const F64 tail = bell * t * (even + odd * u);
    return x < 0.0 ? 2.0 - tail : tail;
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

// The bits of a vector of elements, as they lie in memory.
template <class T>
using Stored = std::conditional_t<sizeof(T) == 2, U16, U32>;

// The first `count` elements of a vector, of which there is at least one. No byte beyond them is touched.
template <class T>
DX_INLINE auto load_part(const T* from, int64_t count) {
  const Stored<T> bits = load_start<Stored<T>>(from, count * sizeof(T));
  return load(reinterpret_cast<const T*>(&bits));
}

// Returns the values as they were stored.
template <class T, class V>
DX_INLINE V store_part(T* to, V v, int64_t count) {
  Stored<T> bits;
  store(reinterpret_cast<T*>(&bits), v);
  store_start(to, bits, count * sizeof(T));
  return load(reinterpret_cast<const T*>(&bits));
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
