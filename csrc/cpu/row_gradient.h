// The gradient of one row's draws, with a class in each lane.
//
// Draw z gets q = grad * exp(z - pooled) / samples. For "probs", z is normalised first, and
// softmax(z) * sum(q) is taken off.
#pragma once

#include "cpu/draws.h"

namespace ff {
namespace {

template <class Body>
FF_INLINE void each_vector(int64_t width, Body body) {
  for (int64_t i = 0; i < width; i += kLanes) body(i);
}

// Returns whether exp(z - pooled) may be taken as the softmax times exp(-pooled), which is so
// unless a probability is near underflow. `grad` receives that factor, if so, and 1 / samples.
inline bool factor_out(const Smooth& job, float* pooled, float* grad) {
  const int64_t width = padded(job.out.width);
  Floats least{};
  each_vector(width, [&](int64_t i) {
    // A class that is masked in every draw gets no gradient, where -inf - -inf would give NaN.
    const Floats value = load(pooled + i), finite = value == -kInfinity ? Floats{} : value;
    store(pooled + i, finite), least = smaller(finite, least);
  });
  const bool factored = job.pooling == Pooling::probs && reduce(least, kMin) > -40;
  const Floats share = splat(1.0f / job.samples);
  each_vector(width, [&](int64_t i) {
    store(grad + i, load(grad + i) * (factored ? share * exponential(-load(pooled + i)) : share));
  });
  return factored;
}

class RowGradient {
 public:
  RowGradient(const Smooth& job, Draws& source)
      : job_(job),
        source_(source),
        width_(padded(job.out.width)),
        memory_(has_draws(job) * kLanes, spaced(width_)),
        grad_(has_draws(job), width_),
        draws_(memory_, has_draws(job) * kLanes, spaced(width_)) {}

  // After `factor_out` and `Draws::start_row`, replaces `total`, the row's gradient, by that of
  // its logits.
  void operator()(const float* logits, const float* pooled, bool factored, float* total,
                  float* const* sums) {
    memcpy(grad_, total, width_ * sizeof(float)), clear(total, width_);
    for (int64_t first = 0; first < job_.samples; first += kLanes) {
      const int count = smaller<int64_t>(kLanes, job_.samples - first);
      source_.make_rows(logits, first, count, draws_.rows);
      for (int i = 0; i < count; ++i) mask_padding(draws_.rows[i], job_.out.width);
      factored ? to_gradients(count, total) : to_gradients_in_log_space(count, pooled, total);
      if (sums) source_.add_to_sums({memory_, count, width_, spaced(width_)}, sums);
    }
  }

 private:
  // Both turn the draws into their gradients, and add those to `total`.
  void to_gradients(int count, float* total) {
    const float* const grad = grad_;
    in_blocks<4>(count, [&](int64_t first, auto block) FF_INLINED {
      constexpr int N = decltype(block)::value;
      float *z[N], peaks[N], scales[N], shares[N];
      Floats sums[N] = {}, weighted[N] = {};
      FF_UNROLL
      for (int n = 0; n < N; ++n) z[n] = draws_.rows[first + n], peaks[n] = peak_of(z[n], width_);
      each_vector(width_, [&](int64_t i) FF_INLINED {
        Floats terms[N];
        FF_UNROLL
        for (int n = 0; n < N; ++n) terms[n] = load(z[n] + i) - peaks[n];
        exponentiate(terms);
        FF_UNROLL
        for (int n = 0; n < N; ++n)
          store(z[n] + i, terms[n]), sums[n] += terms[n], weighted[n] += terms[n] * load(grad + i);
      });
      FF_UNROLL
      for (int n = 0; n < N; ++n) {
        scales[n] = 1 / reduce(sums[n], kAdd);
        shares[n] = reduce(weighted[n], kAdd) * scales[n] * scales[n];
      }
      each_vector(width_, [&](int64_t i) FF_INLINED {
        Floats sum = load(total + i), own = load(grad + i);
        FF_UNROLL
        for (int n = 0; n < N; ++n) {
          const Floats q = load(z[n] + i) * (own * scales[n] - shares[n]);
          store(z[n] + i, q), sum += q;
        }
        store(total + i, sum);
      });
    });
  }

  void to_gradients_in_log_space(int count, const float* pooled, float* total) {
    const Pooling pooling = job_.pooling;
    if (pooling == Pooling::probs) log_softmax(draws_.rows, count, width_);
    const auto part = [&](const float* z, int64_t i) {
      const Floats own = load(grad_ + i);
      return pooling == Pooling::logits ? own : own * exponential(load(z + i) - load(pooled + i));
    };
    for (float* const* z = draws_.rows; z < draws_.rows + count; ++z) {
      Floats parts{};
      if (pooling == Pooling::probs) each_vector(width_, [&](int64_t i) { parts += part(*z, i); });
      const float share = reduce(parts, kAdd);
      each_vector(width_, [&](int64_t i) {
        Floats q = part(*z, i);
        if (pooling == Pooling::probs) q -= share * exponential(load(*z + i));
        store(*z + i, q), store(total + i, load(total + i) + q);
      });
    }
  }

  const Smooth& job_;
  Draws& source_;
  const int64_t width_;
  const Buffer<> memory_, grad_;
  const Addresses<float> draws_;
};

}  // namespace
}  // namespace ff
