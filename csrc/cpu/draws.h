// The draws of smoothing under a linear head, one row at a time.
// A draw moves the logits along k directions, so it costs k x classes and never touches d.
#pragma once

#include "cpu/edit.h"
#include "cpu/softmax.h"

namespace ff {
namespace {

constexpr double kExpCost = 20, kNormalCost = 40;  // in multiply-adds
constexpr int64_t kFewClasses = 40;  // up to here, a lane is better spent on a draw than on a class

// In multiply-adds, for a row that is gated.
inline double cost_of_draws(const Smooth& job, int64_t rank) {
  const double draws = job.steering.noise != 0 ? job.samples : 0, width = padded(job.out.width);
  return (draws + 1) * width * (rank + kExpCost) + draws * rank * kNormalCost + 500;
}

FF_INLINE bool is_noisy(float first_coordinate, const Steering& steering) {
  return steering.noise != 0 && is_gated(__builtin_fabsf(first_coordinate), steering);
}

class Draws {
 public:
  Draws(const Smooth& job, const Matrix& directions)
      : job_(job), directions_(directions), noise_(1, directions.rows + 1) {}

  // Turns `coordinates` into the weights that all draws share, and moves `logits`, if given.
  FF_INLINE void start_row(int64_t row, float* logits, float* coordinates) {
    row_ = row, logits_ = logits;
    for (int64_t j = 0; j < directions_.rows; ++j) coordinates[j] *= job_.steering.gain;
    if (logits && directions_.rows) combine(&logits, 1, {coordinates, 0, 1}, directions_, &logits);
  }

  // Of the latest draws: a vector for each direction, a draw to a lane.
  float* noise() const { return reinterpret_cast<float*>(&noise_[0]); }

  // Writes the logits of count <= kLanes draws.
  FF_INLINE void make(int64_t first, int count, float* const* draws) {
    make_noise(first);
    const float* bases[kLanes];
    for (const float*& base : bases) base = logits_;
    combine(bases, count, {noise(), 1, kLanes}, directions_, draws);
  }

  bool suits_lanes() const {
    return job_.pooling == Pooling::probs && job_.out.width <= kFewClasses && job_.samples > 2;
  }

  // The softmaxes of kLanes draws, with a vector for each class. Those past the last draw are 0.
  FF_INLINE void make_in_lanes(int64_t first, Floats* p) {
    make_noise(first);
    const int64_t classes = job_.out.width;
    Floats peak = splat(kLowest);
    in_blocks<4>(classes, [&](int64_t c, auto block) __attribute__((always_inline)) {
      Floats z[decltype(block)::value];
      FF_UNROLL
      for (int i = 0; i < block.value; ++i) z[i] = splat(logits_[c + i]);
      for (int64_t j = 0; j < directions_.rows; ++j) FF_UNROLL
      for (int i = 0; i < block.value; ++i) z[i] += noise_[j] * directions_[j][c + i];
      FF_UNROLL
      for (int i = 0; i < block.value; ++i) p[c + i] = z[i], peak = larger(z[i], peak);
    });
    float* terms = reinterpret_cast<float*>(p);
    const Floats sum = exponentiate_all(terms, classes, peak, terms);
    const Floats scale = lane_numbers() < uint32_t(job_.samples - first) ? 1 / sum : Floats{};
    for (int64_t c = 0; c < classes; ++c) p[c] *= scale;
  }

 private:
  void make_noise(int64_t first) {
    const Bits low = Bits{} + uint32_t(row_), high = Bits{} + uint32_t(row_ >> 32);
    draw_noise(job_.steering.seed, low, high, lane_numbers() + uint32_t(first), directions_.rows,
               job_.steering.noise, noise_);
  }

  const Smooth& job_;
  const Matrix& directions_;
  Buffer<Floats> noise_;
  int64_t row_;
  const float* logits_;
};

}  // namespace
}  // namespace ff
