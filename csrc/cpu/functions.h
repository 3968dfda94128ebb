// exp, log and a point on the unit circle, each good to a few units in the last place.
#pragma once

#include "cpu/simd.h"

namespace ff {
namespace {

constexpr float kLn2 = 0.693147180560f;

// c0 + c1 x + c2 x^2 + ...
template <class... Rest>
FF_INLINE Floats polynomial(Floats x, float c0, Rest... rest) {
  if constexpr (sizeof...(rest) == 0)
    return splat(c0);
  else
    return c0 + x * polynomial(x, rest...);
}

// Replaces each x by exp(x); results under 1e-38 are 0, and those over 1e38 are infinite.
// One exp is a long chain of dependent steps, so several vectors take each step together.
template <int N>
FF_INLINE void exponentiate(Floats (&x)[N]) {
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits; 127 is the exponent bias.
  constexpr float kRound = 0x1.8p23f + 127, kLog2E = 1.44269504089f;
  // The polynomial of least relative error for 2^x on [-1/2, 1/2], highest power first.
  constexpr float kPowers[] = {0.00132647271f, 0.00967151264f, 0.0555073374f,
                               0.240222421f,   0.693146978f,   1};
  Floats biased[N], sum[N];
  FF_UNROLL
  for (int i = 0; i < N; ++i) x[i] = smaller(splat(88.8f), larger(splat(-88.0f), x[i]));
  FF_UNROLL
  for (int i = 0; i < N; ++i) biased[i] = x[i] * kLog2E + kRound;
  FF_UNROLL
  for (int i = 0; i < N; ++i)
    x[i] = x[i] * kLog2E - (biased[i] - kRound), sum[i] = splat(kPowers[0]);
  FF_UNROLL
  for (int term = 1; term < 6; ++term) FF_UNROLL
  for (int i = 0; i < N; ++i) sum[i] = sum[i] * x[i] + kPowers[term];
  FF_UNROLL
  for (int i = 0; i < N; ++i) x[i] = sum[i] * (Floats)((Bits)biased[i] << 23);
}

FF_INLINE Floats exponential(Floats x) {
  Floats one[] = {x};
  exponentiate(one);
  return one[0];
}

// For a normal, finite x > 0.
FF_INLINE Floats logarithm_of_positive(Floats x) {
  // x = 2^exponent * m with m in [sqrt(1/2), sqrt(2)), and log m = 2 atanh((m - 1) / (m + 1)).
  const Ints exponent = (Ints)((Bits)x - 0x3F3504F3) >> 23;
  const Floats m = (Floats)((Bits)x - ((Bits)exponent << 23)), s = (m - 1) / (m + 1);
  return to_floats(exponent) * kLn2 +
         s * polynomial(s * s, 2.0f, 2 / 3.0f, 2 / 5.0f, 2 / 7.0f, 2 / 9.0f);
}

// Also for 0 and NaN.
FF_INLINE Floats logarithm(Floats x) { return x > 0 ? logarithm_of_positive(x) : x - kInfinity; }

// The point at `radius` and an angle of `turns` / 2^32 turns.
FF_INLINE void from_polar(Floats radius, Bits turns, Floats& x, Floats& y) {
  // The nearest half turn gives the sign. The rest is pi t, for polynomials of least error.
  const Floats r = (Floats)((Bits)radius ^ ((turns + (1u << 30)) & (1u << 31)));
  const Floats t = to_floats((Ints)(turns << 1)) * 0x1p-32f, t2 = t * t;
  x = r * polynomial(t2, 0.99999995f, -4.9347929f, 4.0584119f, -1.3318802f, 0.21969679f);
  y = r * t * polynomial(t2, 3.1415926f, -5.1677069f, 2.5500314f, -0.59804517f, 0.077220127f);
}

}  // namespace
}  // namespace ff
