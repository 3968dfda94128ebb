// Pools the draws of one row's logits into one prediction, a few draws at a time.
#pragma once

#include "cpu/kernels.h"
#include "cpu/matrix.h"
#include "cpu/softmax.h"

namespace ff {
namespace {

class Pool {
 public:
  Pool(int64_t classes, Pooling pooling)
      : classes_(classes),
        width_(padded(classes)),
        pooling_(pooling),
        memory_(kLanes + 2, spaced(classes)) {
    for (int i = 0; i < kLanes; ++i) draws_[i] = memory_ + i * spaced(classes);
    total_ = memory_ + kLanes * spaced(classes), peak_ = total_ + spaced(classes);
  }

  // `make(first, count, rows)` writes count <= kLanes draws, in passes from 0 that are all alike.
  // The result stays valid until the next call.
  template <class Make>
  const float* operator()(int64_t samples, Make make) {
    const auto each_batch = [&](auto add) {
      for (int64_t i = 0; i < width_; i += kLanes)
        store(total_ + i, Floats{}), store(peak_ + i, splat(kLowest));
      for (int64_t first = 0; first < samples; first += kLanes) {
        const int count = smaller<int64_t>(kLanes, samples - first);
        make(first, count, draws_);
        for (int i = 0; i < count; ++i) mask_padding(draws_[i], classes_);
        add(count);
      }
    };
    if (samples == 1) {
      make(0, 1, draws_);
      mask_padding(draws_[0], classes_);
      if (pooling_ == Pooling::probs) log_softmax(draws_, 1, width_);
      return draws_[0];
    }
    if (pooling_ == Pooling::logits) {
      each_batch([&](int count) {
        for (int i = 0; i < count; ++i) add_scaled(draws_ + i, {1.0f / samples});
      });
      return total_;
    }
    if (pooling_ == Pooling::probs) {
      bool in_range = true;
      each_batch([&](int count) { in_range = in_range && add_probabilities(count); });
      if (in_range && !underflowed()) return log_mean(samples, false);
    }
    each_batch([&](int count) { add_in_log_space(count); });
    return log_mean(samples, true);
  }

  // The same from the sum of the softmaxes, which `fill(row)` writes. Null if they underflowed.
  template <class Fill>
  const float* from_probabilities(int64_t samples, Fill fill) {
    fill(total_);
    return underflowed() ? nullptr : log_mean(samples, false);
  }

 private:
  template <int N>
  FF_INLINE void add_scaled(float* const* draws, const float (&scales)[N]) {
    float *total = total_, *rows[N];
    FF_UNROLL
    for (int n = 0; n < N; ++n) rows[n] = draws[n];
    for (int64_t i = 0, width = width_; i < width; i += kLanes) {
      Floats sum{};
      FF_UNROLL
      for (int n = 0; n < N; ++n) sum += load(rows[n] + i) * scales[n];
      store(total + i, load(total + i) + sum);
    }
  }

  // One exp for each logit, where log space takes two. Draws seldom differ by much, so one peak
  // serves a batch. Returns false if it did not.
  bool add_probabilities(int count) {
    const int64_t width = width_;
    const float peak = peak_of(draws_[0], width);
    bool in_range = true;
    in_blocks<4>(count, [&](int64_t first, auto block) FF_INLINED {
      constexpr int N = decltype(block)::value;
      float *rows[N], scales[N];
      Floats sums[N] = {};
      FF_UNROLL
      for (int n = 0; n < N; ++n) rows[n] = draws_[first + n];
      for (int64_t i = 0; i < width; i += kLanes) {
        Floats terms[N];
        FF_UNROLL
        for (int n = 0; n < N; ++n) terms[n] = load(rows[n] + i) - peak;
        exponentiate(terms);
        FF_UNROLL
        for (int n = 0; n < N; ++n) store(rows[n] + i, terms[n]), sums[n] += terms[n];
      }
      FF_UNROLL
      for (int n = 0; n < N; ++n) {
        scales[n] = 1 / reduce(sums[n], kAdd);
        in_range &= scales[n] > 1e-9f && scales[n] < 1e6f;
      }
      add_scaled(rows, scales);
    });
    return in_range;
  }

  bool underflowed() const {
    int tiny = 0;
    for (int64_t i = 0; i < classes_; ++i) tiny |= total_[i] < 1e-22f;
    return tiny;
  }

  void add_in_log_space(int count) {
    if (pooling_ == Pooling::probs) log_softmax(draws_, count, width_);
    for (int64_t i = 0; i < width_; i += kLanes) {
      const Floats before = load(peak_ + i);
      Floats peak = before;
      for (int draw = 0; draw < count; ++draw) peak = larger(load(draws_[draw] + i), peak);
      Floats sum = load(total_ + i) * exponential(before - peak);
      in_blocks<4>(count, [&](int64_t first, auto block) FF_INLINED {
        Floats terms[decltype(block)::value];
        FF_UNROLL
        for (int n = 0; n < block.value; ++n) terms[n] = load(draws_[first + n] + i) - peak;
        exponentiate(terms);
        FF_UNROLL
        for (int n = 0; n < block.value; ++n) sum += terms[n];
      });
      store(total_ + i, sum), store(peak_ + i, peak);
    }
  }

  const float* log_mean(int64_t samples, bool add_peak) {
    for (int64_t i = 0; i < width_; i += kLanes) {
      const Floats mean = logarithm(load(total_ + i) * (1.0f / samples));
      const Floats peak = add_peak ? load(peak_ + i) : Floats{};
      store(total_ + i, peak == kInfinity ? peak : mean + peak);
    }
    return total_;
  }

  const int64_t classes_, width_;
  const Pooling pooling_;
  Buffer<> memory_;
  float *draws_[kLanes], *total_, *peak_;
};

}  // namespace
}  // namespace ff
