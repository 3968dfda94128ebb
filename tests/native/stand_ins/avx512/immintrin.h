// The AVX-512 intrinsics that the kernels use, written from Intel's descriptions, so that the
// 16-lane build can run on a processor without them.
#pragma once

#include <cstdint>

template <class T, int N>
struct Lanes {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
using __m512 = Lanes<float, 16>::type;
using __m512i = Lanes<uint64_t, 8>::type;
using __m256i = Lanes<uint64_t, 4>::type;
constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

static inline __m512 _mm512_max_ps(__m512 a, __m512 b) { return a > b ? a : b; }
static inline __m512 _mm512_min_ps(__m512 a, __m512 b) { return a < b ? a : b; }
static inline __m512i _mm512_mul_epu32(__m512i a, __m512i b) {
  return (a & 0xFFFFFFFF) * (b & 0xFFFFFFFF);
}

static inline __m512 _mm512_insertf32x4(__m512 x, Lanes<float, 4>::type quad, int place) {
  for (int i = 0; i < 4; ++i) x[4 * place + i] = quad[i];
  return x;
}

static inline __m512 _mm512_castps128_ps512(Lanes<float, 4>::type quad) {
  return _mm512_insertf32x4(__m512{}, quad, 0);
}

static inline __m512 _mm512_sqrt_ps(__m512 x) {
  for (int i = 0; i < 16; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

static inline uint16_t _mm512_movepi32_mask(__m512i x) {
  uint16_t bits = 0;
  for (int i = 0; i < 16; ++i) bits |= ((Lanes<uint32_t, 16>::type)x)[i] >> 31 << i;
  return bits;
}

static inline __m512i _mm512_cvtepu16_epi32(__m256i x) {
  return (__m512i) __builtin_convertvector((Lanes<uint16_t, 16>::type)x, Lanes<uint32_t, 16>::type);
}

static inline uint16_t _mm512_test_epi32_mask(__m512i a, __m512i b) {
  return _mm512_movepi32_mask((__m512i)((Lanes<uint32_t, 16>::type)(a & b) != 0));
}

static inline __m512i _mm512_mask_add_epi32(__m512i others, uint16_t mask, __m512i a, __m512i b) {
  using Words = Lanes<uint32_t, 16>::type;
  Words result = (Words)others;
  for (int i = 0; i < 16; ++i)
    if (mask >> i & 1) result[i] = ((Words)a)[i] + ((Words)b)[i];
  return (__m512i)result;
}

static inline __m512i _mm512_maskz_permutexvar_epi16(uint32_t mask, __m512i places, __m512i x) {
  using Halves = Lanes<uint16_t, 32>::type;
  Halves result{};
  for (int i = 0; i < 32; ++i)
    if (mask >> i & 1) result[i] = ((Halves)x)[((Halves)places)[i] % 32];
  return (__m512i)result;
}

static inline __m512i _mm512_permutexvar_epi16(__m512i places, __m512i x) {
  return _mm512_maskz_permutexvar_epi16(~0u, places, x);
}

// The upper half is undefined, so here it is not 0.
static inline __m512i _mm512_castsi256_si512(__m256i x) {
  return __m512i{x[0], x[1], x[2], x[3], ~0ul, ~0ul, ~0ul, ~0ul};
}

static inline __m256i _mm512_castsi512_si256(__m512i x) { return __m256i{x[0], x[1], x[2], x[3]}; }

static inline __m512 _mm512_cvtph_ps(__m256i x) {
  return __builtin_convertvector((Lanes<_Float16, 16>::type)x, __m512);
}

static inline __m256i _mm512_cvtps_ph(__m512 x, int) {
  return (__m256i) __builtin_convertvector(x, Lanes<_Float16, 16>::type);
}
