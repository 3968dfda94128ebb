// Saliency masks: one read of the gradients for a threshold, and little more for a top share.
#pragma once

#include "cpu/chunks.h"
#include "cpu/noise.h"
#include "cpu/top_share.h"

namespace ff {
namespace {

inline void sigmoid_mask(Spans spans, const MaskSettings& settings) {
  const float gamma = settings.gamma, tau = settings.tau;
  const SigmoidBounds bounds(gamma, tau);
  const float surely = bounds.surely_kept, never = bounds.never_kept;
  each_chunk_in_parallel(spans, [=](const Span& span, int64_t begin, int64_t end, int64_t) {
    each_word(
        span, begin, end, [=, bits = span.bits](int64_t word, const Keys& keys, uint32_t live) {
          Ints largest = keys[0];
          FF_UNROLL
          for (int v = 1; v < kPerWord; ++v) largest = larger(largest, keys[v]);
          if (to_bits((Floats)largest < surely) == (1u << kLanes) - 1)
            return void(bits[word] = live);
          uint32_t kept = word_where(keys, [=](Ints key, int) { return (Floats)key < surely; });
          if (kept != word_where(keys, [=](Ints key, int) { return (Floats)key <= never; }))
            kept = word_where(keys, [=](Ints key, int) {
              return is_below_sigmoid((Floats)key, (Floats)key, gamma, tau);
            });
          bits[word] = kept & live;
        });
  });
}

inline void stochastic_mask(Spans spans, const MaskSettings& settings) {
  const float gamma = settings.gamma, tau = settings.tau;
  const uint64_t seed = *settings.seed;
  each_chunk_in_parallel(spans, [=](const Span& span, int64_t begin, int64_t end, int64_t) {
    Bits random[kPerWord][4];
    each_word(span, begin, end, [&](int64_t word, const Keys& keys, uint32_t live) {
      if (word % 4 == 0) {
        FF_UNROLL
        for (int v = 0; v < kPerWord; ++v)
          mask_words(random[v], lane_numbers() + v * kLanes, span.index, word / 4, seed);
      }
      span.bits[word] =
          live & word_where(keys, [&](Ints key, int v) {
            return is_below_sigmoid(uniform(random[v][word % 4]), (Floats)key, gamma, tau);
          });
    });
  });
}

void make_mask(Spans spans, MaskSettings settings) {
  if (settings.rule == MaskRule::sigmoid)
    sigmoid_mask(spans, settings);
  else if (settings.rule == MaskRule::stochastic)
    stochastic_mask(spans, settings);
  else
    TopShare(spans, settings.keep).run();
}

}  // namespace
}  // namespace ff
