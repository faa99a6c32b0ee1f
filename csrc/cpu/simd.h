// The thin vector layer: the only file with intrinsics. Each kernel file is compiled once for each
// instruction set, with DX_ISA naming its namespace.
#pragma once

#include <utility>

#include "../portable.h"

#if defined(DX_AVX512) || defined(DX_AVX2)
#include <immintrin.h>
#elif defined(DX_NEON)
#include <arm_neon.h>
#elif defined(__SSE2__)
#include <emmintrin.h>
#endif

// For loops over long chains of arithmetic, which the processor overlaps only if their instructions alternate.
// GCC does that only when asked.
#ifdef __clang__
#define DX_INTERLEAVED
#else
#define DX_INTERLEAVED __attribute__((optimize("schedule-insns", "sched-pressure")))
#endif

namespace dx::DX_ISA {

#if defined(DX_AVX512)
constexpr int kLanes = 16;
#elif defined(DX_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

typedef float F32 __attribute__((vector_size(4 * kLanes)));
typedef double F64 __attribute__((vector_size(4 * kLanes)));
typedef int32_t I32 __attribute__((vector_size(4 * kLanes)));
typedef uint32_t U32 __attribute__((vector_size(4 * kLanes)));
typedef uint64_t U64 __attribute__((vector_size(4 * kLanes)));
typedef uint16_t U16 __attribute__((vector_size(2 * kLanes)));
typedef uint16_t TwoU16 __attribute__((vector_size(4 * kLanes)));

template <class V>
DX_INLINE V load_as(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
DX_INLINE void store_as(void* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

// Lane i of the result is lane Pick(i) of the concatenation of a and b.
template <int (*Pick)(int), int... I>
DX_INLINE U32 shuffle(U32 a, U32 b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick(I)...);
#else
  // As floats, for which GCC knows x86's two-source shuffle.
  return U32(__builtin_shuffle(F32(a), F32(b), I32{std::integral_constant<int, Pick(I)>::value...}));
#endif
}

template <int (*Pick)(int)>
DX_INLINE U32 shuffle(U32 a, U32 b) {
  return shuffle<Pick>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// By halves, so that few of the additions wait for each other.
template <class Scalar, class V>
DX_INLINE Scalar sum_of_lanes(V v) {
  if constexpr (sizeof v == 2 * sizeof(Scalar)) {
    return v[0] + v[1];
  } else {
    typedef Scalar Narrow __attribute__((vector_size(sizeof v / 2)));
    return sum_of_lanes<Scalar>(load_as<Narrow>(&v) + load_as<Narrow>(reinterpret_cast<char*>(&v) + sizeof v / 2));
  }
}

// The high halves of the lanes of a, then those of b.
template <int... I>
DX_INLINE TwoU16 high_halves(U32 a, U32 b, std::integer_sequence<int, I...>) {
#ifdef __clang__
  return __builtin_shufflevector(TwoU16(a), TwoU16(b), (2 * I + 1)...);
#else
  return __builtin_shuffle(TwoU16(a), TwoU16(b), TwoU16{(2 * I + 1)...});
#endif
}

DX_INLINE TwoU16 high_halves(U32 a, U32 b) { return high_halves(a, b, std::make_integer_sequence<int, 2 * kLanes>{}); }

// Picks that stay within each group of four lanes, where they take one instruction. `evens` and `odds` split
// the lanes of a and b; `zip_low` and `zip_high` undo that.
constexpr int evens(int lane) { return lane / 4 * 4 + lane % 2 * 2 + lane % 4 / 2 * kLanes; }
constexpr int odds(int lane) { return evens(lane) + 1; }
constexpr int zip_low(int lane) { return lane / 4 * 4 + lane % 4 / 2 + lane % 2 * kLanes; }
constexpr int zip_high(int lane) { return zip_low(lane) + 2; }

// Each platform provides:
//   multiply_low  the 64-bit products of the low halves of the lanes (not on NEON, whose Philox is its own)
//   load_draws    kLanes draws from kLanes / 2 words: each word, then that word with its halves swapped
//   widen         from 16-bit to 32-bit lanes
//   from_half, to_half, sqrt
// Those with masked moves also provide these, for a vector `V` of 32-bit or 16-bit lanes:
//   load_start, store_start  move the first `bytes` of a vector and touch no others
#if defined(DX_AVX512)

#define DX_MASKED_MOVES
template <class V>
DX_INLINE V load_start(const void* from, int64_t bytes) {
  const uint32_t mask = (uint64_t(1) << bytes / 2) - 1;
  if constexpr (sizeof(V) == 64) return V(_mm512_maskz_loadu_epi16(mask, from));
  else return V(_mm256_maskz_loadu_epi16(mask, from));
}
template <class V>
DX_INLINE void store_start(void* to, V v, int64_t bytes) {
  const uint32_t mask = (uint64_t(1) << bytes / 2) - 1;
  if constexpr (sizeof(V) == 64) _mm512_mask_storeu_epi16(to, mask, __m512i(v));
  else _mm256_mask_storeu_epi16(to, mask, __m256i(v));
}

DX_INLINE U64 multiply_low(U64 a, U64 b) { return U64(_mm512_mul_epu32(__m512i(a), __m512i(b))); }
DX_INLINE U32 load_draws(const uint32_t* words) {
  const __m512i spread = _mm512_cvtepu32_epi64(load_as<__m256i>(words));
  return U32(_mm512_shuffle_epi8(spread, _mm512_set4_epi32(0x09080B0A, 0x0B0A0908, 0x01000302, 0x03020100)));
}
DX_INLINE U32 widen(U16 v) { return U32(_mm512_cvtepu16_epi32(__m256i(v))); }
DX_INLINE F32 from_half(U16 v) { return F32(_mm512_cvtph_ps(__m256i(v))); }
DX_INLINE U16 to_half(F32 v) { return U16(_mm512_cvtps_ph(__m512(v), _MM_FROUND_TO_NEAREST_INT)); }
DX_INLINE F32 sqrt(F32 v) { return F32(_mm512_sqrt_ps(__m512(v))); }

#elif defined(DX_AVX2)

#define DX_MASKED_MOVES
DX_INLINE __m256i words_below(int64_t bytes) { return __m256i(I32{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(bytes / 4)); }

// Masks cover 32 bits, so the last 16-bit lane is moved apart.
template <class V>
DX_INLINE V load_start(const void* from, int64_t bytes) {
  const int* words = static_cast<const int*>(from);
  if constexpr (sizeof(V) == 32) {
    return V(_mm256_maskload_epi32(words, words_below(bytes)));
  } else {
    const U16 pairs = U16(_mm_maskload_epi32(words, _mm256_castsi256_si128(words_below(bytes))));
    const uint16_t last = load_as<uint16_t>(static_cast<const char*>(from) + bytes - 2);
    return U16{2, 4, 6, 8, 10, 12, 14, 16} == uint16_t(bytes) ? U16{} + last : pairs;
  }
}
template <class V>
DX_INLINE void store_start(void* to, V v, int64_t bytes) {
  if constexpr (sizeof(V) == 32) {
    _mm256_maskstore_epi32(static_cast<int*>(to), words_below(bytes), __m256i(v));
  } else {
    _mm_maskstore_epi32(static_cast<int*>(to), _mm256_castsi256_si128(words_below(bytes)), __m128i(v));
    store_as(static_cast<char*>(to) + bytes - 2, uint16_t(v[bytes / 2 - 1]));
  }
}

DX_INLINE U64 multiply_low(U64 a, U64 b) { return U64(_mm256_mul_epu32(__m256i(a), __m256i(b))); }
DX_INLINE U32 load_draws(const uint32_t* words) {
  const U32 bytes = {0x03020100, 0x01000302, 0x07060504, 0x05040706, 0x0B0A0908, 0x09080B0A, 0x0F0E0D0C, 0x0D0C0F0E};
  return U32(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(words)), __m256i(bytes)));
}
DX_INLINE U32 widen(U16 v) { return U32(_mm256_cvtepu16_epi32(__m128i(v))); }
DX_INLINE F32 from_half(U16 v) { return F32(_mm256_cvtph_ps(__m128i(v))); }
DX_INLINE U16 to_half(F32 v) { return U16(_mm256_cvtps_ph(__m256(v), _MM_FROUND_TO_NEAREST_INT)); }
DX_INLINE F32 sqrt(F32 v) { return F32(_mm256_sqrt_ps(__m256(v))); }

#elif defined(DX_NEON)

DX_INLINE U32 load_draws(const uint32_t* words) {
  const U32 bytes = {0x03020100, 0x01000302, 0x07060504, 0x05040706};
  return U32(vqtbl1q_u8(uint8x16_t(vcombine_u32(vld1_u32(words), vdup_n_u32(0))), uint8x16_t(bytes)));
}
DX_INLINE U32 widen(U16 v) { return vmovl_u16(v); }
DX_INLINE F32 from_half(U16 v) { return vcvt_f32_f16(vreinterpret_f16_u16(v)); }
DX_INLINE U16 to_half(F32 v) { return vreinterpret_u16_f16(vcvt_f16_f32(v)); }
DX_INLINE F32 sqrt(F32 v) { return vsqrtq_f32(v); }

#else

#ifdef __SSE2__
DX_INLINE U64 multiply_low(U64 a, U64 b) { return U64(_mm_mul_epu32(__m128i(a), __m128i(b))); }
#else
DX_INLINE U64 multiply_low(U64 a, U64 b) { return (a & 0xFFFFFFFFu) * (b & 0xFFFFFFFFu); }
#endif
DX_INLINE U32 load_draws(const uint32_t* words) {
  const U32 pair = {words[0], words[1], 0, 0};
  return shuffle<zip_low>(pair, (pair << 16) | (pair >> 16));
}
DX_INLINE U32 widen(U16 v) { return __builtin_convertvector(v, U32); }
DX_INLINE F32 from_half(U16 v) {
  const U32 bits = widen(v), magnitude = (bits & 0x7FFFu) << 13;
  // One multiplication moves the exponent's bias and normalises subnormal values.
  const U32 finite = U32(F32(magnitude) * 0x1p112f);
  return F32((bits & 0x8000u) << 16 | (magnitude >= 0x0F800000u ? magnitude | 0x7F800000u : finite));
}
DX_INLINE U16 to_half(F32 v) {
  const U32 magnitude = U32(v) & 0x7FFFFFFFu;
  // Adding 0.5 leaves a subnormal's rounded bits at the bottom of the significand.
  const U32 subnormal = U32(F32(magnitude) + 0.5f) - 0x3F000000u;
  const U32 normal = (magnitude - (112u << 23) + 0xFFFu + (magnitude >> 13 & 1u)) >> 13;
  const U32 beyond = 0x7C00u | (U32(magnitude > 0x7F800000u) & 0x200u);
  const U32 rounded = magnitude < 0x38800000u ? subnormal : magnitude < 0x47800000u ? normal : beyond;
  return __builtin_convertvector((U32(v) >> 16 & 0x8000u) | rounded, U16);
}
DX_INLINE F32 sqrt(F32 v) {
  for (int lane = 0; lane < kLanes; ++lane) v[lane] = __builtin_sqrtf(v[lane]);
  return v;
}

#endif

#ifndef DX_MASKED_MOVES
template <class V>
DX_INLINE V load_start(const void* from, int64_t bytes) {
  V v{};
  __builtin_memcpy(&v, from, bytes);
  return v;
}
template <class V>
DX_INLINE void store_start(void* to, V v, int64_t bytes) {
  __builtin_memcpy(to, &v, bytes);
}
#endif

// Philox's word type: `kBlocks` blocks side by side, and how they reach memory in the stream's order.
#ifdef DX_NEON

struct VectorWord {
  using Type = U32;
  static constexpr int kBlocks = kLanes;

  static DX_INLINE U32 block_numbers() { return U32{0, 1, 2, 3}; }

  static DX_INLINE void multiply(U32 a, uint32_t b, U32& high, U32& low) {
    const U32 first = U32(vmull_n_u32(vget_low_u32(a), b)), second = U32(vmull_high_n_u32(a, b));
    low = vuzp1q_u32(first, second);
    high = vuzp2q_u32(first, second);
  }

  static DX_INLINE void store(uint32_t* words, const U32 (&c)[4]) {
    vst4q_u32(words, uint32x4x4_t{{c[0], c[1], c[2], c[3]}});
  }
};

#else

// A word sits in the low half of a 64-bit lane. The high half is junk that no multiplication reads, which
// saves every shuffle between rounds.
struct VectorWord {
  using Type = U64;
  static constexpr int kBlocks = kLanes / 2;

  // Numbered so that `store` needs no shuffle across 128-bit groups.
  static DX_INLINE U64 block_numbers() {
    U64 numbers{};
    DX_UNROLL
    for (int lane = 0; lane < kBlocks; ++lane) numbers[lane] = lane / 2 + lane % 2 * (kBlocks / 2);
    return numbers;
  }

  static DX_INLINE void multiply(U64 a, uint32_t b, U64& high, U64& low) {
    low = multiply_low(a, U64{} + b);
    high = low >> 32;
  }

  static DX_INLINE void store(uint32_t* words, const U64 (&c)[4]) {
    const U32 front = shuffle<evens>(U32(c[0]), U32(c[1])), back = shuffle<evens>(U32(c[2]), U32(c[3]));
    store_as(words, shuffle<evens>(front, back));
    store_as(words + kLanes, shuffle<odds>(front, back));
  }
};

#endif

}  // namespace dx::DX_ISA
