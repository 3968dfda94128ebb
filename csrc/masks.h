// The per-weight maths of saliency masks and masked optimisers.
// V is float on a GPU and a vector on a CPU; exponential and square_root are defined for it
// before this file is included.
#pragma once

#include "philox.h"
#include "spans.h"

namespace ff {
namespace {

// Eq. 3 keeps a weight when |g| is below this; its stochastic reading keeps it this often.
template <class V>
FF_SHARED V sigmoid_threshold(V size, float gamma, float tau) {
  return 1.0f / (1.0f + exponential(-gamma * (size - tau)));
}

// Weight i takes word (i / 32) % 4 of the counter (i % 32, tensor, i / 128), so that a vector or
// a warp makes four words of mask from one call.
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
