// Vectors at the native width of the instruction set being compiled.
// Intrinsics appear only where the compilers' vector extensions give slow code.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#if defined(FF_AVX512) || defined(FF_AVX2) || defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define FF_INLINE inline __attribute__((always_inline))
#define FF_INLINED __attribute__((always_inline))  // for a lambda
#define FF_APART __attribute__((noinline))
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

constexpr bool kManyRegisters = kLanes == 16;  // 32 of them, for larger blocks of sums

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

// Between rows whose stores overlap. GCC's unroll-and-jam overlooks that, and reorders them.
FF_INLINE void keep_stores_in_order() { asm volatile("" ::: "memory"); }

template <class T>
FF_INLINE T larger(T a, T b) {
  return a > b ? a : b;
}
template <class T>
FF_INLINE constexpr T smaller(T a, T b) {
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

FF_INLINE int64_t blocks_of(int64_t size, int64_t count) { return (count + size - 1) / size; }
FF_INLINE int64_t padded(int64_t count) { return blocks_of(kLanes, count) * kLanes; }
FF_INLINE Floats splat(float value) { return value - Floats{}; }
FF_INLINE float* floats(Floats* vectors) { return reinterpret_cast<float*>(vectors); }
FF_INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }

FF_INLINE Bits lane_numbers() {
  static constexpr uint32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Bits>(numbers);
}

#ifdef __clang__
#define FF_SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define FF_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, decltype(a < b){__VA_ARGS__})
#endif

template <int... From, int... Lane>
FF_INLINE Floats mix_lanes(Floats a, Floats b, std::integer_sequence<int, Lane...>) {
  constexpr int from[] = {From / 4 * kLanes + From % 4 ...};
  return FF_SHUFFLE(a, b, from[Lane % 4] + Lane / 4 * 4 ...);
}

// Shuffles each four lanes alike: 0 to 3 name those of a, and 4 to 7 those of b.
template <int... From>
FF_INLINE Floats mix(Floats a, Floats b) {
  return mix_lanes<From...>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Of each four lanes.
FF_INLINE void transpose(Floats (&v)[4]) {
  const Floats a = mix<0, 4, 1, 5>(v[0], v[1]), b = mix<2, 6, 3, 7>(v[0], v[1]);
  const Floats c = mix<0, 4, 1, 5>(v[2], v[3]), d = mix<2, 6, 3, 7>(v[2], v[3]);
  v[0] = mix<0, 1, 4, 5>(a, c), v[1] = mix<2, 3, 6, 7>(a, c);
  v[2] = mix<0, 1, 4, 5>(b, d), v[3] = mix<2, 3, 6, 7>(b, d);
}

// A vector whose lanes 4i to 4i + 3 are quad(i).
template <class Quads>
FF_INLINE Floats join(Quads quad) {
#if defined(FF_AVX512)
  const __m512 low = _mm512_insertf32x4(_mm512_castps128_ps512(quad(0)), quad(1), 1);
  return (Floats)_mm512_insertf32x4(_mm512_insertf32x4(low, quad(2), 2), quad(3), 3);
#elif defined(FF_AVX2)
  return (Floats)_mm256_set_m128(quad(1), quad(0));
#else
  return quad(0);
#endif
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

// The sums of four vectors.
FF_INLINE Quad sum_each(const Floats* v) {
  const Floats a = mix<0, 4, 1, 5>(v[0], v[1]) + mix<2, 6, 3, 7>(v[0], v[1]);
  const Floats b = mix<0, 4, 1, 5>(v[2], v[3]) + mix<2, 6, 3, 7>(v[2], v[3]);
  return fold_to_quad(mix<0, 1, 4, 5>(a, b) + mix<2, 3, 6, 7>(a, b), kAdd);
}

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

using Longs = VectorOf<uint64_t, kLanes / 2>::type;

// The 64-bit products of `factor` and the low word of each lane.
FF_INLINE Longs multiply_low(Longs x, uint32_t factor) {
  [[maybe_unused]] const Longs factors = Longs{} + factor;
#if defined(FF_AVX512)
  return (Longs)_mm512_mul_epu32((__m512i)x, (__m512i)factors);
#elif defined(FF_AVX2)
  return (Longs)_mm256_mul_epu32((__m256i)x, (__m256i)factors);
#elif defined(__SSE2__)
  return (Longs)_mm_mul_epu32((__m128i)x, (__m128i)factors);
#elif defined(__aarch64__)
  return (Longs)vmull_n_u32(vmovn_u64((uint64x2_t)x), factor);
#else
  return (x & 0xFFFFFFFF) * factor;
#endif
}

}  // namespace
}  // namespace ff
