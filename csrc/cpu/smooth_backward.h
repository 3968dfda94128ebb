// The gradient of smoothing. The draws are made again, so the forward pass keeps none of them.
//
// Draw z gets q = grad * exp(z - pooled) / samples. For "probs", z is normalised first, and
// softmax(z) * sum(q) is taken off.
#pragma once

#include "cpu/draws.h"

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
        memory_(kLanes + 3, stride_),
        coordinates_(1, padded(rank_)) {
    float* next = memory_;
    for (float*& draw : draws_) draw = next, next += stride_;
    float** const others[] = {&logits_, &grad_, &pooled_};
    for (float** row : others) *row = next, next += stride_;
  }

  // Fills the padded row `total` with the logits' gradient, and adds this row's part of the
  // directions' gradient to `sums`, unless that is null.
  void spread_row(int64_t row, float* total, float* const* sums) {
    total_ = total;
    read_row(job_.coordinates, row, coordinates_);
    read_row(job_.grad, row, grad_), read_row(job_.pooled, row, pooled_);
    // The shares of "lse" and "logits" add up to 1, so only the directions' gradient needs each.
    const bool moved = is_moved(coordinates_[0], job_.steering);
    const bool drawn =
        is_noisy(coordinates_[0], job_.steering) && (sums || job_.pooling == Pooling::probs);
    if (drawn) read_row(job_.logits, row, logits_);
    if (drawn || (moved && sums)) source_.start_row(row, drawn ? logits_ : nullptr, coordinates_);
    drawn ? spread_draws(sums) : spread_one();
    if (moved && sums) combine(sums, rank_, {coordinates_, 1, 0}, rows_from(total_, 1), sums);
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
      const Floats level = load(pooled_ + i), nan_if_any = level - level;
      const Floats own = level == -kInfinity ? Floats{} : load(grad_ + i) + nan_if_any;
      store(total_ + i, own), sum += own;
    });
    if (job_.pooling == Pooling::lse) return;
    exponentiate_all(pooled_, width_ / kLanes, Floats{}, pooled_, -reduce(sum, kAdd));
    add_rows(total_, total_, pooled_, width_);
  }

  void spread_draws(float* const* sums) {
    const int64_t samples = job_.samples;
    const bool factored = prepare(samples);
    if (factored && source_.suits_lanes()) return spread_in_lanes(sums);
    for (int64_t first = 0; first < samples; first += kLanes) {
      const int count = smaller<int64_t>(kLanes, samples - first);
      source_.make(first, count, draws_);
      for (int i = 0; i < count; ++i) mask_padding(draws_[i], job_.out.width);
      factored ? to_gradients(count) : to_gradients_in_log_space(count);
      if (sums)
        combine(sums, rank_, {source_.noise(), kLanes, 1}, rows_from(draws_[0], count), sums);
    }
  }

  void spread_in_lanes(float* const* sums) {
    const int64_t classes = job_.out.width;
    Floats q[kFewClasses], total[kFewClasses];
    for (int64_t c = 0; c < classes; ++c) total[c] = Floats{};
    for (int64_t first = 0; first < job_.samples; first += kLanes) {
      source_.make_in_lanes(first, q);
      Floats share{};
      for (int64_t c = 0; c < classes; ++c) share += q[c] * grad_[c];
      for (int64_t c = 0; c < classes; ++c) total[c] += q[c] *= grad_[c] - share;
      for (int64_t j = 0; sums && j < rank_; ++j)
        for (int64_t c = 0; c < classes; ++c)
          sums[j][c] += reduce(q[c] * load(source_.noise() + j * kLanes), kAdd);
    }
    for (int64_t c = 0; c < classes; ++c) total_[c] = reduce(total[c], kAdd);
  }

  // Returns whether exp(z - pooled) may be taken as the softmax times exp(-pooled), which is
  // so unless a probability is near underflow. That factor is then put into `grad_`.
  bool prepare(int64_t samples) {
    each_vector([&](int64_t i) {
      store(grad_ + i, load(grad_ + i) * (1.0f / samples)), store(total_ + i, Floats{});
    });
    if (job_.pooling == Pooling::logits) return false;
    Floats least{};
    each_vector([&](int64_t i) {
      // A class that is masked in every draw gets no gradient, where -inf - -inf would give NaN.
      const Floats value = load(pooled_ + i), finite = value == -kInfinity ? Floats{} : value;
      store(pooled_ + i, finite), least = smaller(finite, least);
    });
    if (job_.pooling != Pooling::probs || !(reduce(least, kMin) > -40)) return false;
    each_vector(
        [&](int64_t i) { store(grad_ + i, load(grad_ + i) * exponential(-load(pooled_ + i))); });
    return true;
  }

  // Both turn the draws into their gradients, and add those to `total_`.
  void to_gradients(int count) {
    float *const grad = grad_, *const total = total_;
    in_blocks<4>(count, [&](int64_t first, auto block) __attribute__((always_inline)) {
      constexpr int N = decltype(block)::value;
      float *z[N], peaks[N], scales[N], shares[N];
      Floats sums[N] = {}, weighted[N] = {};
      FF_UNROLL
      for (int n = 0; n < N; ++n) z[n] = draws_[first + n], peaks[n] = peak_of(z[n], width_);
      each_vector([&](int64_t i) __attribute__((always_inline)) {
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
      each_vector([&](int64_t i) __attribute__((always_inline)) {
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

  void to_gradients_in_log_space(int count) {
    const Pooling pooling = job_.pooling;
    if (pooling == Pooling::probs) log_softmax(draws_, count, width_);
    const auto part = [&](const float* z, int64_t i) {
      const Floats own = load(grad_ + i);
      return pooling == Pooling::logits ? own : own * exponential(load(z + i) - load(pooled_ + i));
    };
    for (float* const* z = draws_; z < draws_ + count; ++z) {
      Floats parts{};
      if (pooling == Pooling::probs) each_vector([&](int64_t i) { parts += part(*z, i); });
      const float share = reduce(parts, kAdd);
      each_vector([&](int64_t i) {
        Floats q = part(*z, i);
        if (pooling == Pooling::probs) q -= share * exponential(load(*z + i));
        store(*z + i, q), store(total_ + i, load(total_ + i) + q);
      });
    }
  }

  const SmoothBackward& job_;
  Draws source_;
  const int64_t rank_, width_, stride_;
  Buffer<> memory_, coordinates_;
  float *draws_[kLanes], *logits_, *grad_, *pooled_, *total_;
};

void smooth_backward(const SmoothBackward& job) {
  const Matrix directions(job.directions, job.out.rows > 2 * kTile);
  const int64_t rows = job.out.rows, rank = directions.rows, stride = spaced(directions.width);
  // Each of a fixed number of parts has its own sums, so that they ignore the thread count.
  const bool summed = job.of_directions.data;
  const int64_t parts = summed ? smaller<int64_t>(rows, 16) : rows;
  const Buffer<> sums(summed ? parts * rank : 0, stride);
  const double cost = 1.5 * cost_of_draws(job, rank) * rows / parts;
  in_parallel(parts, cost, [&](int64_t part, int64_t end) {
    Spreader spreader(job, directions);
    const Buffer<float*> own(summed, rank);
    const Buffer<> total(1, directions.width);
    for (; part < end; ++part) {
      for (int64_t j = 0; summed && j < rank; ++j)
        own[j] = clear(sums + (part * rank + j) * stride, stride);
      for (int64_t row = part; row < rows; row += parts) {
        spreader.spread_row(row, total, own);
        write_row(job.out, row, total);
      }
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
