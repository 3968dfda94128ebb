// Vectors at the native width of the instruction set being compiled.
// Intrinsics appear only where the compilers' vector extensions give slow code.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(FF_AVX512) || defined(FF_AVX2) || defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FF_INLINE inline __attribute__((always_inline))
#define FF_UNROLL _Pragma("GCC unroll 16")

namespace ff {
namespace {

#if defined(FF_AVX512)
constexpr int kLanes = 16;
#elif defined(FF_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
using Floats = VectorOf<float, kLanes>::type;
using Ints = VectorOf<int32_t, kLanes>::type;
using Bits = VectorOf<uint32_t, kLanes>::type;
using Shorts = VectorOf<uint16_t, kLanes>::type;
using Quad = VectorOf<float, 4>::type;

constexpr float kInfinity = __builtin_inff();

// memcpy would do, but GCC then keeps arrays of sums on the stack.
template <class V>
struct __attribute__((packed, may_alias)) Unaligned {
  V value;
};

template <class V = Floats>
FF_INLINE V load(const void* from) {
  return static_cast<const Unaligned<V>*>(from)->value;
}

template <class V>
FF_INLINE void store(void* to, V value) {
  static_cast<Unaligned<V>*>(to)->value = value;
}

template <class T>
FF_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}
template <class T>
FF_INLINE T smaller(T a, T b) {
  return a < b ? a : b;
}

// Against a constant, GCC turns the templates above into a compare and a blend.
#if defined(FF_AVX512)
FF_INLINE Floats larger(Floats a, Floats b) { return (Floats)_mm512_max_ps((__m512)a, (__m512)b); }
FF_INLINE Floats smaller(Floats a, Floats b) { return (Floats)_mm512_min_ps((__m512)a, (__m512)b); }
#elif defined(FF_AVX2)
FF_INLINE Floats larger(Floats a, Floats b) { return (Floats)_mm256_max_ps((__m256)a, (__m256)b); }
FF_INLINE Floats smaller(Floats a, Floats b) { return (Floats)_mm256_min_ps((__m256)a, (__m256)b); }
#endif

FF_INLINE int64_t padded(int64_t count) { return (count + kLanes - 1) / kLanes * kLanes; }
FF_INLINE Floats splat(float value) { return value - Floats{}; }
FF_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

FF_INLINE Bits lane_numbers() {
  static constexpr uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Bits>(numbers);
}

#ifdef __clang__
#define FF_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define FF_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, VectorOf<int32_t, 4>::type{__VA_ARGS__})
#endif

FF_INLINE void transpose(Quad (&q)[4]) {
  const Quad a = FF_SHUFFLE(q[0], q[1], 0, 4, 1, 5), b = FF_SHUFFLE(q[0], q[1], 2, 6, 3, 7);
  const Quad c = FF_SHUFFLE(q[2], q[3], 0, 4, 1, 5), d = FF_SHUFFLE(q[2], q[3], 2, 6, 3, 7);
  q[0] = FF_SHUFFLE(a, c, 0, 1, 4, 5), q[1] = FF_SHUFFLE(a, c, 2, 3, 6, 7);
  q[2] = FF_SHUFFLE(b, d, 0, 1, 4, 5), q[3] = FF_SHUFFLE(b, d, 2, 3, 6, 7);
}

// Combines the two halves of a vector until four lanes are left.
template <class V, class Combine>
FF_INLINE Quad fold_to_quad(V value, Combine combine) {
  if constexpr (sizeof(V) == sizeof(Quad)) {
    return value;
  } else {
    union {
      V whole;
      typename VectorOf<float, sizeof(V) / 8>::type half[2];
    } parts{value};
    return fold_to_quad(combine(parts.half[0], parts.half[1]), combine);
  }
}

template <class Combine>
FF_INLINE float reduce(Floats value, Combine combine) {
  Quad q = fold_to_quad(value, combine);
  q = combine(q, FF_SHUFFLE(q, q, 2, 3, 0, 1));
  return combine(q, FF_SHUFFLE(q, q, 1, 0, 3, 2))[0];
}

constexpr auto kAdd = [](auto a, auto b) { return a + b; };
constexpr auto kMax = [](auto a, auto b) { return larger(a, b); };
constexpr auto kMin = [](auto a, auto b) { return smaller(a, b); };

FF_INLINE Floats square_root(Floats x) {
#if defined(FF_AVX512)
  return (Floats)_mm512_sqrt_ps((__m512)x);
#elif defined(FF_AVX2)
  return (Floats)_mm256_sqrt_ps((__m256)x);
#else
  for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
#endif
}

// One bit for each lane of a comparison, and back.
FF_INLINE uint32_t to_bits(Ints mask) {
#if defined(FF_AVX512)
  return _mm512_movepi32_mask((__m512i)mask);
#elif defined(FF_AVX2)
  return _mm256_movemask_ps((__m256)mask);
#elif defined(__SSE2__)
  return _mm_movemask_ps((__m128)mask);
#else
  const Bits bits = (Bits)mask & (Bits{} + 1) << lane_numbers();
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

FF_INLINE Ints from_bits(uint32_t bits) {
  static constexpr uint32_t powers[] = {1,   2,   4,    8,    16,   32,   64,    128,
                                        256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
  return (load<Bits>(powers) & bits) == load<Bits>(powers);
}

// The high and low words of the 64-bit products x * factor.
FF_INLINE void multiply_wide(Bits x, uint32_t factor, Bits& high, Bits& low) {
#if defined(FF_AVX512) || defined(FF_AVX2) || defined(__SSE2__)
  using Longs = VectorOf<uint64_t, kLanes / 2>::type;
  const auto times = [factors = Bits{} + factor](Longs value) {
#if defined(FF_AVX512)
    return (Longs)_mm512_mul_epu32((__m512i)value, (__m512i)factors);
#elif defined(FF_AVX2)
    return (Longs)_mm256_mul_epu32((__m256i)value, (__m256i)factors);
#else
    return (Longs)_mm_mul_epu32((__m128i)value, (__m128i)factors);
#endif
  };
  high = (Bits)((times((Longs)x) >> 32) | (times((Longs)x >> 32) & 0xFFFFFFFF00000000u));
#else
  for (int lane = 0; lane < kLanes; ++lane) high[lane] = uint64_t{x[lane]} * factor >> 32;
#endif
  low = x * factor;
}

}  // namespace
}  // namespace ff
