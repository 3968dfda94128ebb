// The coordinates of a tile of rows, by whichever product suits them.
#pragma once

#include "cpu/turned.h"

namespace ff {
namespace {

// The directions that rows are measured along, and perhaps the same in bfloat16.
struct Basis {
  Basis part(int64_t first, int64_t count) const {
    return {floats.part(first, count), pairs.part(first, count)};
  }

  Block floats;
  Rows<Bf16> pairs;
};

// Holds the basis for the rows of `h`. Pairs are made only of a bfloat16 one that is `reused`.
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

  template <class E>
  void operator()(const Addresses<const E>& x, const Turned& m, Totals out, Lookahead ahead) {
    if constexpr (kPaired<E, Bf16>)
      if (m.is_paired()) return m(x, out, ahead);
    m(center(x), out, ahead);
  }

  // The rows less the center, in float32, until the next call.
  template <class E>
  Block center(const Addresses<const E>& x) {
    const float* center = center_.data;
    for (int64_t i = 0; i < x.count; ++i)
      each_overlapping(width_, [=, from = x.rows[i], to = scratch_ + i * stride_](int64_t j) {
        store(to + j, center ? load_floats(from + j) - load(center + j) : load_floats(from + j));
      });
    return {scratch_, x.count, width_, stride_};
  }

 private:
  const Block center_;
  const int64_t width_, stride_;
  const Buffer<> scratch_;
};

}  // namespace
}  // namespace ff
