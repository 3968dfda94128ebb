// The per-weight maths of saliency masks and masked optimisers.
// V is float on a GPU and a vector on a CPU; exponential and square_root are defined for it
// before this file is included.
#pragma once

#include <math.h>

#include "philox.h"
#include "spans.h"

namespace ff {
namespace {

// Eq. 3 keeps a weight when its size |g| is below sigmoid(gamma * (|g| - tau)), and the stochastic
// reading when a uniform number is. A division would cost a GPU as much as the rest of the kernel.
template <class V>
FF_SHARED auto is_below_sigmoid(V value, V size, float gamma, float tau) {
  return value * (1.0f + exponential(-gamma * (size - tau))) < 1.0f;
}

// A size up to 1 has a threshold between those of 0 and of 1, so most sizes need no exp.
struct SigmoidBounds {
  float surely_kept, never_kept;  // sizes below the first, and above the second

  FF_SHARED SigmoidBounds(float gamma, float tau) {
    const float at_zero = 1 / (1 + expf(gamma * tau)), at_one = 1 / (1 + expf(gamma * (tau - 1)));
    surely_kept = 0.9999f * fminf(at_zero, at_one), never_kept = 1.0001f * fmaxf(at_zero, at_one);
  }
};

// Weight i takes word (i / 32) % 4 of the counter (i % 32, tensor, i / 128), so that one call
// serves the same bit of four words of mask.
template <class Word>
FF_SHARED void mask_words(Word (&words)[4], Word lane, uint32_t tensor, uint64_t group,
                          uint64_t seed) {
  words[0] = lane, words[1] = Word{} + tensor;
  words[2] = Word{} + static_cast<uint32_t>(group),
  words[3] = Word{} + static_cast<uint32_t>(group >> 32);
  philox(words, seed);
}

// One optimiser step for one weight, with torch.optim's formulas.
template <Optimizer kind, class V>
FF_SHARED void step_weight(const StepSettings& s, V& weight, V gradient, V& first, V& second) {
  if constexpr (kind == Optimizer::adamw) {
    first = first + (gradient - first) * s.one_minus_beta1;
    second = second * s.beta2 + gradient * gradient * s.one_minus_beta2;
    const V scale = square_root(second) * s.inverse_root_correction + s.eps;
    weight = weight * (1.0f - s.weight_decay) - s.lr * first / scale;
  } else {
    if (s.weight_decay != 0) gradient = gradient + s.weight_decay * weight;
    if constexpr (kind == Optimizer::momentum) gradient = first = s.beta1 * first + gradient;
    weight = weight - s.lr * gradient;
  }
}

}  // namespace
}  // namespace ff
