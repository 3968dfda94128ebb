// Which rows of a tile move, and how far along each direction.
#pragma once

#include "cpu/combine.h"
#include "cpu/dots.h"
#include "cpu/kernels.h"
#include "cpu/noise.h"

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
inline Weights steer(const Steering& steering, const Picked& rows, int64_t rank, float* weights) {
  const float gain = steering.gain;
  for (int64_t i = 0, end = rows.count * rank; i < end; ++i) weights[i] *= gain;
  const Buffer<Floats> noise(steering.noise != 0, rank + kTurnSlack);
  for (int i = 0; noise && i < rows.count;) {
    Slots slots;
    float* owners[kLanes];
    int lanes = 0;
    for (; i < rows.count && lanes < kLanes; ++i)
      if (rows.noisy[i])
        slots.set_row(lanes, rows.first + rows.places[i]), owners[lanes++] = weights + i * rank;
    if (!lanes) break;
    draw_noise(steering.seed, slots, rank, steering.noise, noise);
    for (int lane = 0; lane < lanes; ++lane)
      for (int64_t j = 0; j < rank; ++j) owners[lane][j] += noise[j][lane];
  }
  return {weights, rank, 1};
}

// The directions that rows are measured along, and perhaps the same in bfloat16.
struct Basis {
  Basis part(int64_t first, int64_t count) const {
    return {floats.part(first, count), pairs.part(first, count)};
  }

  Block floats;
  Rows<Bf16> pairs;
};

// Holds the basis for the rows of `h`.
class BasisCopy {
 public:
  BasisCopy(const View& view, const View& h, bool reused)
      : floats_(view, Ends::ragged, reused),
        pairs_(reused && view.type == Type::bf16 && lies_in_pairs(h) ? Block(floats_) : Block{}) {}

  Basis operator*() const { return {floats_, pairs_}; }

 private:
  const Matrix floats_;
  const Rounded pairs_;
};

// Finds (x - center) . m[c] for the rows of one tile.
class Projector {
 public:
  Projector(const Block& center, int64_t width, int64_t capacity)
      : center_(center), width_(width), stride_(spaced(width)), scratch_(capacity, stride_) {}

  template <class E>
  void operator()(const Addresses<const E>& x, const Basis& basis, Totals out,
                  Lookahead ahead = {}) {
    if constexpr (kPaired<E, Bf16>)
      if (!center_ && basis.pairs) return dots(x.rows, x.count, basis.pairs, out, ahead);
    // Rows that are read several times are first converted and aligned.
    const Block& m = basis.floats;
    const int64_t in_one_read = sizeof(E) == 4 ? (width_ % kLanes ? 16 : m.rows)
                                : width_ < 64  ? 2 * kDotColumns
                                               : kDotColumns;
    if (!center_ && m.rows <= in_one_read) return dots(x.rows, x.count, m, out, ahead);
    dots(addresses(center(x)).rows, x.count, m, out, ahead);
  }

  // The same from m turned.
  template <class E>
  void turned(const Addresses<const E>& x, const Block& m, float* out, Lookahead ahead) {
    combine(nullptr, x.count, {center(x).data, stride_, 1}, m,
            Addresses(out, x.count, m.width).rows, ahead);
  }

 private:
  template <class E>
  Block center(const Addresses<const E>& x) {
    const float* center = center_.data;
    for (int64_t i = 0; i < x.count; ++i)
      each_overlapping(width_, [=, from = x.rows[i], to = scratch_ + i * stride_](int64_t j) {
        store(to + j, center ? load_floats(from + j) - load(center + j) : load_floats(from + j));
      });
    return {scratch_, x.count, width_, stride_};
  }

  const Block center_;
  const int64_t width_, stride_;
  const Buffer<> scratch_;
};

}  // namespace
}  // namespace ff
