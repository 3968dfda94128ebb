// Conversions between float32 and the two 16-bit formats, rounding to nearest even.
#pragma once

#include "cpu/simd.h"
#include "view.h"

namespace ff {
namespace {

FF_INLINE Bits widen(Shorts x) {
#if defined(FF_AVX512)
  return (Bits)_mm512_cvtepu16_epi32((__m256i)x);
#elif defined(FF_AVX2)
  return (Bits)_mm256_cvtepu16_epi32((__m128i)x);
#else
  return __builtin_convertvector(x, Bits);
#endif
}

// For values that fit in 16 bits, unsigned.
FF_INLINE Shorts narrow(Bits x) {
#if defined(FF_AVX2)
  const __m256i all = (__m256i)x;
  return (Shorts)_mm_packus_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
#else
  return __builtin_convertvector(x, Shorts);
#endif
}

// AVX-512 adds under a mask, and moves halves between lanes, in one step each.
#if defined(FF_AVX512)
// To the high half of each lane.
FF_INLINE Bits round_to_bf16(Floats x) {
  const __m512i down = (__m512i)(x == x ? (Bits)x + 0x7FFF : Bits{} + 0x7FC00000);
  const auto odd = _mm512_test_epi32_mask((__m512i)x, (__m512i)(Bits{} + 0x10000));
  return (Bits)_mm512_mask_add_epi32(down, odd, down, (__m512i)(Bits{} + 1));
}

FF_INLINE Floats from_bf16(Shorts x) {
  const __m512i all = _mm512_castsi256_si512((__m256i)x);
  return (Floats)_mm512_maskz_permutexvar_epi16(0xAAAAAAAA, (__m512i)(lane_numbers() << 16), all);
}

FF_INLINE Shorts high_halves(Bits x) {
  const Bits odd_halves = lane_numbers() * 0x40004 + 0x30001;
  return (Shorts)_mm512_castsi512_si256(_mm512_permutexvar_epi16((__m512i)odd_halves, (__m512i)x));
}
#else
FF_INLINE Bits round_to_bf16(Floats x) {
  return x == x ? (Bits)x + 0x7FFF + ((Bits)x >> 16 & 1) : Bits{} + 0x7FC00000;
}

FF_INLINE Floats from_bf16(Shorts x) { return (Floats)(widen(x) << 16); }
FF_INLINE Shorts high_halves(Bits x) { return narrow(x >> 16); }
#endif

FF_INLINE Shorts to_bf16(Floats x) { return high_halves(round_to_bf16(x)); }

FF_INLINE Floats from_f16(Shorts x) {
#if defined(FF_AVX512)
  return (Floats)_mm512_cvtph_ps((__m256i)x);
#elif defined(FF_AVX2)
  return (Floats)_mm256_cvtph_ps((__m128i)x);
#elif defined(__aarch64__)
  return (Floats)vcvt_f32_f16((float16x4_t)x);
#else
  const Bits bits = widen(x), magnitude = (bits & 0x7FFF) << 13;
  const Bits finite =
      (Bits)((Floats)magnitude * 0x1p112f);  // the two exponent biases differ by 112
  return (Floats)((magnitude >= 0x7C00u << 13 ? magnitude | 0x7F800000 : finite) |
                  bits >> 15 << 31);
#endif
}

FF_INLINE Shorts to_f16(Floats x) {
#if defined(FF_AVX512)
  return (Shorts)_mm512_cvtps_ph((__m512)x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(FF_AVX2)
  return (Shorts)_mm256_cvtps_ph((__m256)x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return (Shorts)vcvt_f16_f32((float32x4_t)x);
#else
  const Bits bits = (Bits)x & 0x7FFFFFFF;
  const Floats magnitude = (Floats)bits;
  // Floats near 0.5 are 2^-24 apart, as subnormal halves are, so the addition rounds for us.
  const Bits subnormal = (Bits)(magnitude + 0.5f) - 0x3F000000;
  const Bits normal = (bits - (112u << 23) + 0xFFF + (bits >> 13 & 1)) >> 13;
  Bits half = magnitude < 0x1p-14f ? subnormal : smaller(normal, Bits{} + 0x7C00);
  half = x == x ? half : Bits{} + 0x7E00;
  return __builtin_convertvector(half | (Bits)x >> 31 << 15, Shorts);
#endif
}

template <Type T>
FF_INLINE Floats load_as(const void* from) {
  if constexpr (T == Type::bf16)
    return from_bf16(load<Shorts>(from));
  else if constexpr (T == Type::f16)
    return from_f16(load<Shorts>(from));
  else if constexpr (T == Type::f32)
    return load(from);
  else {
    VectorOf<double, kLanes>::type wide;
    memcpy(&wide, from, sizeof wide);
    return __builtin_convertvector(wide, Floats);
  }
}

template <Type T>
FF_INLINE void store_as(void* to, Floats value) {
  if constexpr (T == Type::bf16)
    store(to, to_bf16(value));
  else if constexpr (T == Type::f16)
    store(to, to_f16(value));
  else if constexpr (T == Type::f32)
    store(to, value);
  else {
    const auto wide = __builtin_convertvector(value, VectorOf<double, kLanes>::type);
    memcpy(to, &wide, sizeof wide);
  }
}

template <Type T>
struct Half {
  uint16_t bits;
};
using Bf16 = Half<Type::bf16>;
using F16 = Half<Type::f16>;

template <class E>
constexpr Type kTypeOf = Type::f32;
template <Type T>
constexpr Type kTypeOf<Half<T>> = T;

FF_INLINE Floats load_floats(const float* from) { return load(from); }
FF_INLINE void store_floats(float* to, Floats value) { store(to, value); }

template <Type T>
FF_INLINE Floats load_floats(const Half<T>* from) {
  return load_as<T>(from);
}

template <Type T>
FF_INLINE void store_floats(Half<T>* to, Floats value) {
  store_as<T>(to, value);
}

template <Type T>
struct TypeTag {
  static constexpr Type value = T;
};

// Calls body(TypeTag<type>), turning a run-time floating type into a compile-time one.
template <class Body>
FF_INLINE void with_type(Type type, Body body) {
  if (type == Type::f32)
    body(TypeTag<Type::f32>{});
  else if (type == Type::bf16)
    body(TypeTag<Type::bf16>{});
  else if (type == Type::f16)
    body(TypeTag<Type::f16>{});
  else
    body(TypeTag<Type::f64>{});
}

// The same for the three types that rows are used in. `body` gets an element, for its type.
template <class Body>
FF_INLINE void with_element(Type type, Body body) {
  type == Type::bf16 ? body(Bf16{}) : type == Type::f16 ? body(F16{}) : body(float{});
}

}  // namespace
}  // namespace ff
