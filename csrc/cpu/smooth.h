// Smoothing under a linear head, and pooling of stacked logits.
// A draw moves the logits along k directions, so it costs k x classes and never touches d.
#pragma once

#include "cpu/edit.h"
#include "cpu/pool.h"

namespace ff {
namespace {

constexpr double kExpCost = 20, kNormalCost = 40;  // in multiply-adds

// One thread's state.
class Smoother {
 public:
  Smoother(const Smooth& job, const Matrix& directions)
      : job_(job),
        directions_(directions),
        pool_(job.out.width, job.pooling),
        noise_(1, directions.rows + 3) {}

  // Overwrites `logits` and `coordinates`.
  void smooth_row(int64_t row, float* logits, float* coordinates) {
    const Steering& steering = job_.steering;
    const bool gated = is_gated(__builtin_fabsf(coordinates[0]), steering);
    if (gated || steering.edit_all) {
      for (int64_t j = 0; j < directions_.rows; ++j) coordinates[j] *= steering.gain;
      combine(&logits, 1, {coordinates, 0, 1}, directions_, &logits);
    }
    const bool noisy = gated && steering.noise != 0;
    const auto make = [&](int64_t first, int count, float* const* draws) {
      if (!noisy) return void(memcpy(draws[0], logits, directions_.width * sizeof(float)));
      const Bits low = Bits{} + uint32_t(row), high = Bits{} + uint32_t(row >> 32);
      draw_noise(steering.seed, low, high, lane_numbers() + uint32_t(first), directions_.rows,
                 steering.noise, noise_);
      const float* bases[kLanes];
      for (const float*& base : bases) base = logits;
      combine(bases, count, {reinterpret_cast<float*>(&noise_[0]), 1, kLanes}, directions_, draws);
    };
    write_row(job_.out, row, pool_(noisy ? job_.samples : 1, make));
  }

  static double cost(const Smooth& job, int64_t rank) {
    const double draws = job.steering.noise != 0 ? job.samples : 0, width = padded(job.out.width);
    return (draws + 1) * width * (rank + kExpCost) + draws * rank * kNormalCost + 500;
  }

 private:
  const Smooth& job_;
  const Matrix& directions_;
  Pool pool_;
  Buffer<Floats> noise_;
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
