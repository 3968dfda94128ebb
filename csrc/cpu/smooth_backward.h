// The gradient of smoothing. The draws are made again, so the forward pass keeps none of them.
//
// Draw z gets q = grad * exp(z - pooled) / samples. For "probs", z is normalised first, and
// softmax(z) * sum(q) is taken off.
#pragma once

#include "cpu/smooth.h"

namespace ff {
namespace {

// One thread's state.
class Spreader {
 public:
  Spreader(const SmoothBackward& job, const Matrix& directions)
      : job_(job),
        source_(job, directions),
        rank_(directions.rows),
        width_(directions.width),
        stride_(spaced(width_)),
        memory_(kLanes + 5, stride_),
        coordinates_(1, padded(rank_)) {
    float* next = memory_;
    for (float*& draw : draws_) draw = next, next += stride_;
    float** const others[] = {&logits_, &grad_, &pooled_, &softmax_, &total_};
    for (float** row : others) *row = next, next += stride_;
  }

  // Adds this row's part of the directions' gradient to `sums`, unless that is null.
  void spread_row(int64_t row, float* const* sums) {
    read_row(job_.logits, row, logits_), read_row(job_.coordinates, row, coordinates_);
    source_.start_row(row, logits_, coordinates_);
    read_row(job_.grad, row, grad_), read_row(job_.pooled, row, pooled_);
    source_.noisy() ? spread_draws(sums) : spread_one();
    if (sums) combine(sums, rank_, {coordinates_, 1, 0}, rows_from(total_, 1), sums);
    write_row(job_.out, row, total_);
  }

 private:
  Matrix rows_from(float* first, int64_t count) const {
    return Matrix(view_of(first, count, width_, stride_));
  }

  template <class Body>
  FF_INLINE void each_vector(Body body) const {
    for (int64_t i = 0, width = width_; i < width; i += kLanes) body(i);
  }

  // A row without noise is its own only draw, whose softmax is exp(pooled).
  void spread_one() {
    if (job_.pooling == Pooling::logits) return void(memcpy(total_, grad_, width_ * sizeof(float)));
    Floats sum{};
    each_vector([&](int64_t i) {
      const Floats own = load(pooled_ + i) == -kInfinity ? Floats{} : load(grad_ + i);
      store(total_ + i, own), sum += own;
    });
    if (job_.pooling == Pooling::lse) return;
    exponentiate_all(pooled_, width_ / kLanes, Floats{}, softmax_, -reduce(sum, kAdd));
    add_rows(total_, total_, softmax_, width_);
  }

  void spread_draws(float* const* sums) {
    const int64_t samples = source_.samples();
    prepare(samples);
    for (int64_t first = 0; first < samples; first += kLanes) {
      const int count = smaller<int64_t>(kLanes, samples - first);
      source_.make(first, count, draws_);
      for (int i = 0; i < count; ++i) {
        to_gradient(draws_[i]);
        add_rows(total_, total_, draws_[i], width_);
      }
      if (sums)
        combine(sums, rank_, {source_.noise(), kLanes, 1}, rows_from(draws_[0], count), sums);
    }
  }

  void prepare(int64_t samples) {
    each_vector([&](int64_t i) {
      store(grad_ + i, load(grad_ + i) * (1.0f / samples)), store(total_ + i, Floats{});
    });
    if (job_.pooling == Pooling::logits) return;
    Floats least{};
    each_vector([&](int64_t i) {
      // A class that is masked in every draw gets no gradient, where -inf - -inf would give NaN.
      const Floats value = load(pooled_ + i), finite = value == -kInfinity ? Floats{} : value;
      store(pooled_ + i, finite), least = smaller(finite, least);
    });
    // Unless a probability is near underflow, exp(z - pooled) is the softmax times exp(-pooled).
    factored_ = job_.pooling == Pooling::probs && reduce(least, kMin) > -40;
    if (factored_)
      each_vector(
          [&](int64_t i) { store(grad_ + i, load(grad_ + i) * exponential(-load(pooled_ + i))); });
  }

  void to_gradient(float* z) {
    if (job_.pooling == Pooling::logits) return void(memcpy(z, grad_, width_ * sizeof(float)));
    mask_padding(z, job_.out.width);
    const bool probs = job_.pooling == Pooling::probs;
    const int64_t vectors = width_ / kLanes;
    float *softmax = softmax_, *grad = grad_, peak = 0, sum = 1;
    if (probs) {
      peak = peak_of(z, width_);
      sum = reduce(exponentiate_all(z, vectors, splat(peak), softmax), kAdd);
    }
    if (!factored_) {
      each_vector([&](int64_t i) { store(z + i, load(z + i) - peak - load(pooled_ + i)); });
      exponentiate_all(z, vectors, splat(__builtin_logf(sum)), z);
    }
    const float *terms = factored_ ? softmax : z, scale = factored_ ? 1 / sum : 1;
    Floats shares{};
    each_vector([&](int64_t i) {
      const Floats q = load(terms + i) * scale * load(grad + i);
      store(z + i, q), shares += q;
    });
    if (!probs) return;
    const float share = reduce(shares, kAdd) / sum;
    each_vector([&](int64_t i) { store(z + i, load(z + i) - load(softmax + i) * share); });
  }

  const SmoothBackward& job_;
  Draws source_;
  const int64_t rank_, width_, stride_;
  Buffer<> memory_, coordinates_;
  float *draws_[kLanes], *logits_, *grad_, *pooled_, *softmax_, *total_;
  bool factored_;
};

void smooth_backward(const SmoothBackward& job) {
  const Matrix directions(job.directions, true);
  const int64_t rows = job.out.rows, rank = directions.rows, stride = spaced(directions.width);
  // Each of a fixed number of parts has its own sums, so that they ignore the thread count.
  const bool summed = job.of_directions.data;
  const int64_t parts = summed ? smaller<int64_t>(rows, 16) : rows;
  const Buffer<> sums(summed ? parts * rank : 0, stride);
  const double cost = 1.5 * Smoother::cost(job, rank) * rows / parts;
  in_parallel(parts, cost, [&](int64_t part, int64_t end) {
    Spreader spreader(job, directions);
    const Buffer<float*> own(summed, rank);
    for (; part < end; ++part) {
      for (int64_t j = 0; summed && j < rank; ++j)
        own[j] = static_cast<float*>(memset(sums + (part * rank + j) * stride, 0, 4 * stride));
      for (int64_t row = part; row < rows; row += parts) spreader.spread_row(row, own);
    }
  });
  for (int64_t j = 0; summed && j < rank; ++j) {
    float* total = sums + j * stride;
    for (int64_t part = 1; part < parts; ++part)
      add_rows(total, total, total + part * rank * stride, directions.width);
    write_row(job.of_directions, j, total);
  }
}

}  // namespace
}  // namespace ff
