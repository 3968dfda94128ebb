// The draws of smoothing under a linear head.
// A draw moves the logits along k directions, so it costs k x classes and never touches d.
#pragma once

#include "cpu/softmax.h"
#include "cpu/steering.h"

namespace ff {
namespace {

constexpr double kExpCost = 20, kNormalCost = 40;  // in multiply-adds
constexpr int64_t kFewClasses =
    128;  // up to here, a lane is better spent on a draw than on a class

// In multiply-adds, for a row that is gated.
inline double cost_of_draws(const Smooth& job, int64_t rank) {
  const double draws = job.steering.noise != 0 ? job.samples : 0, width = padded(job.out.width);
  return (draws + 1) * width * (rank + kExpCost) + draws * rank * kNormalCost + 500;
}

// Rows of logits at a time: as many as stay in L1, but enough for a block of `combine`.
FF_INLINE int64_t rows_to_smooth(const Smooth& job) {
  return job.out.width <= 64 ? kMostRows : job.out.width <= 512 ? kTile : 3;
}

// A tile's rows by what happens to them.
struct Fates {
  Fates(const Smooth& job, int64_t first, const Block& coordinates)
      : drawn(first), single(first), moved_once(first) {
    const Steering steering = job.steering;
    const bool draws = has_draws(job);
    for (int i = 0; i < coordinates.rows; ++i) {
      const bool gated = is_gated(__builtin_fabsf(*coordinates[i]), steering), many = gated & draws;
      drawn.add_if(many, i), single.add_if(!many, i);
      moved_once.add_if(!many & (gated | steering.edit_all), i, gated);
    }
  }

  Picked drawn, single, moved_once;  // a single row is its own only draw, and may be moved
};

// Writes the weights of rows that move once, `rank` apart.
inline Weights weigh(const Steering& steering, const Picked& rows, const Block& coordinates,
                     int64_t rank, float* weights) {
  for (int i = 0; i < rows.count; ++i)
    memcpy(weights + i * rank, coordinates[rows.places[i]], rank * sizeof(float));
  return steer(steering, rows, rank, {weights, rank});
}

// Makes kLanes draws at a time, of one row or of several.
class Draws {
 public:
  Draws(const Smooth& job, const Block& directions)
      : job_(job),
        directions_(directions),
        rank_(directions.rows),
        coordinates_(has_draws(job), rank_ + kTurnSlack),
        most_batches_(1 + 48 / (1 + rank_)),
        noise_(has_draws(job), most_batches_ * in_pairs(rank_) + 2) {}

  // Lane i makes draws of the row at places[i], which has `each` lanes side by side.
  void start(int64_t first, const int* places, int each, const Block& coordinates) {
    for (int lane = 0; lane < kLanes; ++lane) slots_.set_row(lane, first + places[lane]);
    each_ = each;
    turn_lanes([&](int i) { return coordinates[places[i]]; }, rank_, floats(coordinates_), kLanes);
  }

  void start_row(int64_t first, int place, const Block& coordinates) {
    int places[kLanes];
    for (int& own : places) own = place;
    start(first, places, kLanes, coordinates);
  }

  // A vector of weights for each direction. Returns the lanes that are not past the last draw.
  // Draws are taken in order, from 0.
  FF_INLINE Ints make_weights(int64_t first_draw) {
    slots_.draw = (lane_numbers() & (each_ - 1)) + uint32_t(first_draw);
    if (first_draw && --batches_left_) {
      weights_ += in_pairs(rank_);
    } else {
      batches_left_ = smaller<int64_t>(most_batches_, (job_.samples - first_draw - 1) / each_ + 1);
      draw_noise(job_.steering.seed, slots_, rank_, job_.steering.noise, weights_ = noise_,
                 batches_left_, each_);
    }
    const float gain = job_.steering.gain;
    for (int64_t j = 0; j < rank_; ++j) weights_[j] += gain * coordinates_[j];
    return slots_.draw < uint32_t(job_.samples);
  }

  const Floats* weights() const { return weights_; }

  // After `start_row`, writes the logits of count <= kLanes draws.
  void make_rows(const float* logits, int64_t first_draw, int count, float* const* draws) {
    make_weights(first_draw);
    combine(nullptr, count, {floats(weights_), 1, kLanes, logits}, directions_, draws);
  }

  // Adds to the directions' gradient, from that of the latest draws' logits.
  void add_to_sums(const Block& of_draws, float* const* sums) const {
    combine(sums, rank_, {floats(weights_), kLanes, 1}, of_draws, sums);
  }

 private:
  const Smooth& job_;
  const Block& directions_;
  const int64_t rank_;
  const Buffer<Floats> coordinates_;
  const int most_batches_;  // of noise at a time: with few directions, one would mostly wait
  const Buffer<Floats> noise_;
  Floats* weights_;
  Slots slots_;
  int each_, batches_left_;
};

}  // namespace
}  // namespace ff
