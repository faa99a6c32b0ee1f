// What lets one header serve scalar CUDA threads and CPU vectors.
#pragma once

#include <cstdint>

// Forced inlining also keeps one instruction set's copy of a function from being linked into another's.
#ifdef __CUDACC__
#define DX_INLINE __host__ __device__ __forceinline__
#define DX_UNROLL _Pragma("unroll")
#else
#define DX_INLINE inline __attribute__((always_inline))
#define DX_UNROLL _Pragma("GCC unroll 16")
#endif

namespace dx {

template <class To, class From>
DX_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
constexpr DX_INLINE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
constexpr DX_INLINE T greater(T a, T b) {
  return a < b ? b : a;
}

DX_INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The polynomial with these coefficients, highest power first.
template <class F, class... Rest>
DX_INLINE F horner(F x, float first, float second, Rest... rest) {
  F sum = x * first + second;
  ((sum = sum * x + rest), ...);
  return sum;
}

}  // namespace dx
