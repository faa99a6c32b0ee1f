// Element types, their 16-byte packs and their maths (the `M` of the shared headers).
//
// Kernel headers also compile as plain C++, which is how the tests run them under sanitizers without a GPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <type_traits>

#include "../portable.h"

namespace dx::cuda {

struct FloatMath {
  using Scalar = float;
  using Float = float;
  using Bits = uint32_t;

  static DX_INLINE float to_float(uint32_t below_2_31) { return float(int32_t(below_2_31)); }

  // Each is one instruction of the special function unit, good to about 2^-21.
#ifdef __CUDA_ARCH__
#define DX_APPROXIMATE(instruction, x, exact) asm(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x))
#else
#define DX_APPROXIMATE(instruction, x, exact) x = exact
#endif
  static DX_INLINE float sqrt(float x) {
    DX_APPROXIMATE("sqrt", x, std::sqrt(x));
    return x;
  }
  static DX_INLINE float reciprocal(float x) {
    DX_APPROXIMATE("rcp", x, 1.0f / x);
    return x;
  }
  static DX_INLINE float exp(float x) {
    x *= 1.44269504f;
    DX_APPROXIMATE("ex2", x, std::exp2(x));
    return x;
  }
  // The angle is turn / 2^32 of a circle. Read as signed it lies in [-pi, pi], where the unit is accurate.
  static DX_INLINE void cos_sin_of_turn(uint32_t turn, float& cos, float& sin) {
    cos = sin = float(int32_t(turn)) * (6.28318531f * 0x1p-32f);
    DX_APPROXIMATE("cos", cos, std::cos(cos));
    DX_APPROXIMATE("sin", sin, std::sin(sin));
  }
#undef DX_APPROXIMATE
};

struct DoubleMath {
  using Scalar = double;
  using Float = double;

  static DX_INLINE double reciprocal(double x) { return 1.0 / x; }
  static DX_INLINE double exp(double x) { return ::exp(x); }
  static DX_INLINE double erfc(double x, double) { return ::erfc(x); }
};

template <class T>
using MathFor = std::conditional_t<std::is_same_v<T, double>, DoubleMath, FloatMath>;

template <class T>
using Wide = typename MathFor<T>::Scalar;

template <class T>
constexpr int kPackWidth = 16 / sizeof(T);

// V consecutive elements that move in one access. 16-bit elements are held and converted in pairs.
template <class T, int V>
struct alignas(V * sizeof(T)) Pack {
  static constexpr bool kPaired = sizeof(T) == 2 && V > 1;
  std::conditional_t<kPaired, uint32_t, T> part[kPaired ? V / 2 : V];

  static DX_INLINE Pack load(const T* from) {
    if constexpr (V == 1) return {{*from}};
    else return bit_cast<Pack>(*reinterpret_cast<const uint4*>(from));
  }

  DX_INLINE void store(T* to) const {
    if constexpr (V == 1) {
      *to = part[0];
    } else {
#ifdef __CUDA_ARCH__
      // The compiler may split a plain store into four.
      const uint4 v = bit_cast<uint4>(*this);
      asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)), "r"(v.x), "r"(v.y),
                   "r"(v.z), "r"(v.w));
#else
      *reinterpret_cast<uint4*>(to) = bit_cast<uint4>(*this);
#endif
    }
  }

  DX_INLINE Wide<T> operator[](int i) const {
    if constexpr (!kPaired) {
      return Wide<T>(part[i]);
    } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      return bit_cast<float>(i % 2 ? part[i / 2] & 0xFFFF0000u : part[i / 2] << 16);
    } else {
      return __half2float(__half(__half_raw{uint16_t(part[i / 2] >> i % 2 * 16)}));
    }
  }

  static DX_INLINE Pack rounded(const Wide<T> (&values)[V]) {
    Pack pack;
    DX_UNROLL
    for (int i = 0; i < V; i += kPaired ? 2 : 1) {
      if constexpr (!kPaired) {
        pack.part[i] = T(values[i]);
      } else if constexpr (std::is_same_v<T, __nv_bfloat16>) {
        pack.part[i / 2] = bit_cast<uint32_t>(__floats2bfloat162_rn(values[i], values[i + 1]));
      } else {
        pack.part[i / 2] = bit_cast<uint32_t>(__floats2half2_rn(values[i], values[i + 1]));
      }
    }
    return pack;
  }
};

}  // namespace dx::cuda
