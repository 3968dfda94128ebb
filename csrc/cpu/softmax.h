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
                                  float* out = nullptr, float scale = 1, float shift = -0.0f) {
  Floats sum{};
  in_blocks<4>(vectors, [&](int64_t first, auto count) FF_INLINED {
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

constexpr int kMostSoftmaxes = 48;
static_assert(kMostSoftmaxes % kLanes == 0);

// Of up to kMostSoftmaxes rows, which take each step together: for a narrow row, each is mostly a
// wait.
inline void log_softmax(float* const* rows, int count, int64_t width) {
  float peaks[kMostSoftmaxes], sums[kMostSoftmaxes] = {};
  for (int r = 0; r < count; ++r) peaks[r] = peak_of(rows[r], width);
  for (int r = 0; r < count; ++r)
    sums[r] = reduce(exponentiate_all(rows[r], width / kLanes, splat(peaks[r])), kAdd);
  for (int r = 0; r < count; r += kLanes) store(sums + r, logarithm(load(sums + r)));
  for (int r = 0; r < count; ++r) {
    float *x = rows[r], peak = peaks[r], log_sum = sums[r];
    for (int64_t i = 0; i < width; i += kLanes) store(x + i, load(x + i) - peak - log_sum);
  }
}

}  // namespace
}  // namespace ff
