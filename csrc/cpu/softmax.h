// The steps of a softmax over a padded row.
#pragma once

#include "cpu/functions.h"
#include "cpu/workspace.h"

namespace ff {
namespace {

constexpr float kLowest = -__FLT_MAX__;  // a finite peak, so that -inf minus it is not NaN

// Logits past the last class are -inf, so that they add nothing to a softmax.
FF_INLINE void mask_padding(float* logits, int64_t classes) {
  float* last = logits + padded(classes) - kLanes;
  const Bits numbers = lane_numbers() + static_cast<uint32_t>(last - logits);
  store(last, numbers < static_cast<uint32_t>(classes) ? load(last) : splat(-kInfinity));
}

FF_INLINE float peak_of(const float* x, int64_t width) {
  Floats even = splat(kLowest), odd = even;
  int64_t i = 0;
  for (; i + kLanes < width; i += 2 * kLanes)
    even = larger(load(x + i), even), odd = larger(load(x + i + kLanes), odd);
  if (i < width) even = larger(load(x + i), even);
  return reduce(larger(even, odd), kMax);
}

// The sum of exp(x - offset) over vectors. `out`, if given, receives each term * scale + shift.
FF_INLINE Floats exponentiate_all(const float* x, int64_t vectors, Floats offset,
                                  float* out = nullptr, float scale = 1, float shift = 0) {
  Floats sum{};
  in_blocks<4>(vectors, [&](int64_t first, auto count) __attribute__((always_inline)) {
    Floats terms[decltype(count)::value];
    FF_UNROLL
    for (int i = 0; i < count.value; ++i) terms[i] = load(x + (first + i) * kLanes) - offset;
    exponentiate(terms);
    FF_UNROLL
    for (int i = 0; i < count.value; ++i) {
      sum += terms[i];
      if (out) store(out + (first + i) * kLanes, terms[i] * scale + shift);
    }
  });
  return sum;
}

FF_INLINE float sum_exp(const float* x, int64_t width, float peak) {
  return reduce(exponentiate_all(x, width / kLanes, splat(peak)), kAdd);
}

FF_INLINE void log_softmax(float* x, int64_t width) {
  const float peak = peak_of(x, width), log_sum = __builtin_logf(sum_exp(x, width, peak));
  for (int64_t i = 0; i < width; i += kLanes) store(x + i, load(x + i) - peak - log_sum);
}

}  // namespace
}  // namespace ff
