// The AVX-512 intrinsics that csrc/cpu/simd.h uses, as loops over lanes. With this first on the include path,
// the 16-lane kernels run on any x86-64 processor.
#pragma once

#include <cstdint>

typedef long long __m256i __attribute__((vector_size(32)));
typedef long long __m512i __attribute__((vector_size(64)));
typedef float __m512 __attribute__((vector_size(64)));
constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

// Lane i of the result, a `To`, is `lane(lanes of v as From, i)`.
template <class Result, class To, class From, class V, class Lane>
inline Result lanewise(V v, Lane lane) {
  From from[sizeof(V) / sizeof(From)];
  To to[sizeof(Result) / sizeof(To)];
  __builtin_memcpy(from, &v, sizeof v);
  for (unsigned i = 0; i < sizeof to / sizeof(To); ++i) to[i] = To(lane(from, i));
  Result result;
  __builtin_memcpy(&result, to, sizeof result);
  return result;
}

constexpr auto same_lane = [](auto* from, unsigned i) { return from[i]; };

inline __m512i _mm512_cvtepu32_epi64(__m256i v) { return lanewise<__m512i, uint64_t, uint32_t>(v, same_lane); }
inline __m512i _mm512_cvtepu16_epi32(__m256i v) { return lanewise<__m512i, uint32_t, uint16_t>(v, same_lane); }
inline __m512 _mm512_cvtph_ps(__m256i v) { return lanewise<__m512, float, _Float16>(v, same_lane); }
inline __m256i _mm512_cvtps_ph(__m512 v, int) { return lanewise<__m256i, _Float16, float>(v, same_lane); }

inline __m512 _mm512_sqrt_ps(__m512 v) {
  return lanewise<__m512, float, float>(v, [](float* from, unsigned i) { return __builtin_sqrtf(from[i]); });
}

inline __m512i _mm512_mul_epu32(__m512i a, __m512i b) {
  return lanewise<__m512i, uint64_t, uint32_t>(
      a, [b](uint32_t* from, unsigned i) { return uint64_t(from[2 * i]) * uint32_t(b[i]); });
}

// Each group of 16 bytes picks from itself.
inline __m512i _mm512_shuffle_epi8(__m512i a, __m512i picks) {
  return lanewise<__m512i, uint8_t, uint8_t>(a, [picks](uint8_t* from, unsigned i) {
    const uint8_t pick = uint8_t(picks[i / 8] >> i % 8 * 8);
    return pick & 0x80 ? 0 : from[i / 16 * 16 + pick % 16];
  });
}

// The last argument is the lowest lane.
inline __m512i _mm512_set4_epi32(int d, int c, int b, int a) {
  const int four[] = {a, b, c, d};
  return lanewise<__m512i, int, int>(__m512i{}, [&](int*, unsigned i) { return four[i % 4]; });
}

template <class V>
inline V masked_load(uint32_t mask, const void* from) {
  return lanewise<V, char, char>(
      V{}, [=](char*, unsigned byte) { return mask >> byte / 2 & 1 ? static_cast<const char*>(from)[byte] : 0; });
}

template <class V>
inline void masked_store(void* to, uint32_t mask, V v) {
  for (unsigned byte = 0; byte < sizeof v; ++byte) {
    if (mask >> byte / 2 & 1) static_cast<char*>(to)[byte] = reinterpret_cast<char*>(&v)[byte];
  }
}

constexpr auto _mm512_maskz_loadu_epi16 = masked_load<__m512i>;
constexpr auto _mm256_maskz_loadu_epi16 = masked_load<__m256i>;
constexpr auto _mm512_mask_storeu_epi16 = masked_store<__m512i>;
constexpr auto _mm256_mask_storeu_epi16 = masked_store<__m256i>;
