// Smoothing under a linear head, and pooling of stacked logits.
// A draw moves the logits along k directions, so it costs k x classes and never touches d.
#pragma once

#include "cpu/edit.h"
#include "cpu/pool.h"

namespace ff {
namespace {

constexpr double kExpCost = 20, kNormalCost = 40;  // in multiply-adds

// Makes the draws of one row at a time.
class Draws {
 public:
  Draws(const Smooth& job, const Matrix& directions)
      : job_(job), directions_(directions), noise_(1, directions.rows + 3) {}

  // Turns `coordinates` into the weights that all draws share, and moves `logits` by them.
  void start_row(int64_t row, float* logits, float* coordinates) {
    const Steering& steering = job_.steering;
    const bool gated = is_gated(__builtin_fabsf(coordinates[0]), steering);
    row_ = row, logits_ = logits, noisy_ = gated && steering.noise != 0;
    if (!gated && !steering.edit_all)
      return void(memset(coordinates, 0, directions_.rows * sizeof(float)));
    for (int64_t j = 0; j < directions_.rows; ++j) coordinates[j] *= steering.gain;
    combine(&logits, 1, {coordinates, 0, 1}, directions_, &logits);
  }

  bool noisy() const { return noisy_; }
  int64_t samples() const { return noisy_ ? job_.samples : 1; }

  // Of the latest draws: a vector for each direction, a draw to a lane.
  const float* noise() const { return reinterpret_cast<float*>(&noise_[0]); }

  FF_INLINE void make(int64_t first, int count, float* const* draws) {
    if (!noisy_) return void(memcpy(draws[0], logits_, directions_.width * sizeof(float)));
    const Bits low = Bits{} + uint32_t(row_), high = Bits{} + uint32_t(row_ >> 32);
    draw_noise(job_.steering.seed, low, high, lane_numbers() + uint32_t(first), directions_.rows,
               job_.steering.noise, noise_);
    const float* bases[kLanes];
    for (const float*& base : bases) base = logits_;
    combine(bases, count, {noise(), 1, kLanes}, directions_, draws);
  }

 private:
  const Smooth& job_;
  const Matrix& directions_;
  Buffer<Floats> noise_;
  int64_t row_;
  const float* logits_;
  bool noisy_;
};

// One thread's state.
class Smoother {
 public:
  Smoother(const Smooth& job, const Matrix& directions)
      : out_(job.out), draws_(job, directions), pool_(job.out.width, job.pooling) {}

  // Overwrites `logits` and `coordinates`.
  void smooth_row(int64_t row, float* logits, float* coordinates) {
    draws_.start_row(row, logits, coordinates);
    write_row(out_, row, pool_(draws_.samples(), [&](auto... wanted) { draws_.make(wanted...); }));
  }

  static double cost(const Smooth& job, int64_t rank) {
    const double draws = job.steering.noise != 0 ? job.samples : 0, width = padded(job.out.width);
    return (draws + 1) * width * (rank + kExpCost) + draws * rank * kNormalCost + 500;
  }

 private:
  const View& out_;
  Draws draws_;
  Pool pool_;
};

void smooth_logits(const SmoothLogits& job) {
  const Matrix directions(job.directions, true);
  in_parallel(job.out.rows, Smoother::cost(job, directions.rows), [&](int64_t begin, int64_t end) {
    Smoother smoother(job, directions);
    const Buffer<> logits(1, directions.width), coordinates(1, padded(directions.rows));
    for (int64_t row = begin; row < end; ++row) {
      read_row(job.logits, row, logits);
      read_row(job.coordinates, row, coordinates);
      smoother.smooth_row(row, logits, coordinates);
    }
  });
}

void aggregate(const Aggregate& job) {
  const int64_t rows = job.out.rows, samples = job.stacked.rows / rows;
  in_parallel(rows, samples * kExpCost * padded(job.out.width), [&](int64_t begin, int64_t end) {
    Pool pool(job.out.width, job.pooling);
    for (int64_t row = begin; row < end; ++row) {
      const auto make = [&](int64_t first, int count, float* const* draws) {
        for (int i = 0; i < count; ++i) read_row(job.stacked, (first + i) * rows + row, draws[i]);
      };
      write_row(job.out, row, pool(samples, make));
    }
  });
}

}  // namespace
}  // namespace ff
