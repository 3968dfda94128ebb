// Which rows of a tile move, and how far along each direction.
#pragma once

#include "cpu/kernels.h"
#include "cpu/noise.h"
#include "cpu/projector.h"

namespace ff {
namespace {

// A NaN score is gated, so that it spreads as it does in h - h U U^T.
FF_INLINE bool is_gated(float score, const Steering& steering) {
  return !(score < steering.threshold);
}

FF_INLINE bool is_moved(float first_coordinate, const Steering& steering) {
  return steering.edit_all || is_gated(__builtin_fabsf(first_coordinate), steering);
}

// Some rows of the tile that starts at row `first`.
struct Picked {
  explicit Picked(int64_t first) : first(first) {}

  // All of them, with noise.
  Picked(int64_t first, int count) : first(first), count(count) {
    for (int i = 0; i < kMostRows; ++i) places[i] = i, noisy[i] = true;
  }

  // Without a branch, since gates follow no pattern.
  FF_INLINE void add_if(bool wanted, int place, bool has_noise = true) {
    places[count] = place, noisy[count] = has_noise, count += wanted;
  }

  template <class E>
  FF_INLINE Addresses<E> of(E* tile, int64_t stride) const {
    Addresses<E> found;
    for (int i = 0, n = found.count = count; i < n; ++i) found.rows[i] = tile + places[i] * stride;
    return found;
  }

  const int64_t first;
  int count = 0, places[kMostRows];
  bool noisy[kMostRows];
};

// Turns the rows' coordinates into their weights: times the gain, plus one draw if noisy.
inline Weights steer(const Steering& steering, const Picked& rows, int64_t rank,
                     Totals coordinates) {
  const auto [weights, stride] = coordinates;
  const float gain = steering.gain;
  for (int64_t i = 0, end = rows.count * stride; i < end; ++i) weights[i] *= gain;
  const Buffer<Floats> noise(steering.noise != 0, rank + kTurnSlack);
  for (int i = 0; noise && i < rows.count;) {
    Slots slots;
    float* owners[kLanes];
    int lanes = 0;
    for (; i < rows.count && lanes < kLanes; ++i)
      if (rows.noisy[i])
        slots.set_row(lanes, rows.first + rows.places[i]), owners[lanes++] = weights + i * stride;
    if (!lanes) break;
    draw_noise(steering.seed, slots, rank, steering.noise, noise);
    for (int lane = 0; lane < lanes; ++lane)
      for (int64_t j = 0; j < rank; ++j) owners[lane][j] += noise[j][lane];
  }
  return {weights, stride, 1};
}

}  // namespace
}  // namespace ff
