// x + weights @ m for a few rows x, with the blocks and the rows of `dots`.
#pragma once

#include <type_traits>

#include "cpu/lookahead.h"

namespace ff {
namespace {

// A small matrix of weights under any layout, and a row that is added as it is.
struct Weights {
  Weights from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride, shift,
            apart};
  }

  const float* data;
  int64_t row_stride, column_stride;
  const float* shift = nullptr;
  // Terms go onto x in order, so that a first one can cancel it exactly, as erasing a column needs.
  // If `apart`, they are summed first, which rounds less where x is a long running total.
  bool apart = false;
};

// All is read before any is written, so the last vector may overlap even in place.
template <int Rows, int Vectors, class E>
FF_INLINE void combine_block(const E* const* x, Weights weights, Block m, int64_t at, E* const* out,
                             Lookahead& ahead) {
  const int64_t last = smaller<int64_t>((Vectors - 1) * kLanes, m.width - kLanes - at);
  const auto offset = [last](int v) { return v == Vectors - 1 ? last : v * kLanes; };
  Floats sums[Rows][Vectors] = {};
  if (x[0] && !weights.apart) FF_UNROLL
  for (int r = 0; r < Rows; ++r) FF_UNROLL
  for (int v = 0; v < Vectors; ++v) sums[r][v] = load_floats(x[r] + at + offset(v));
  const float *basis = m.data + at, *weight = weights.data;
  for (int64_t left = m.rows; left--; basis += m.stride, weight += weights.column_stride) {
    Floats factor[Rows];
    FF_UNROLL
    for (int r = 0; r < Rows; ++r) factor[r] = splat(weight[r * weights.row_stride]);
    FF_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats direction = load(basis + offset(v));
      FF_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] += factor[r] * direction;
    }
    ahead.advance();
  }
  if (x[0] && weights.apart) FF_UNROLL
  for (int r = 0; r < Rows; ++r) FF_UNROLL
  for (int v = 0; v < Vectors; ++v) sums[r][v] += load_floats(x[r] + at + offset(v));
  if (weights.shift) FF_UNROLL
  for (int r = 0; r < Rows; ++r) FF_UNROLL
  for (int v = 0; v < Vectors; ++v) sums[r][v] += load(weights.shift + at + offset(v));
  FF_UNROLL
  for (int r = 0; r < Rows; ++r) FF_UNROLL
  for (int v = 0; v < Vectors; ++v) store_floats(out[r] + at + offset(v), sums[r][v]);
}

// Columns [begin, end) of rows whose count is a multiple of Rows.
template <int Rows, int Vectors, class E>
FF_APART void combine_strips(const E* const* x, int64_t rows, const Weights& weights,
                             const Block& m, int64_t begin, int64_t end, E* const* out,
                             Lookahead& shared) {
  Lookahead ahead = shared;
  const Block basis = m;
  Weights own = weights;
  for (int64_t r = 0; r < rows; r += Rows, own.data += Rows * own.row_stride) {
    const E* from[Rows];
    E* to[Rows];
    FF_UNROLL
    for (int i = 0; i < Rows; ++i) from[i] = x ? x[r + i] : nullptr, to[i] = out[r + i];
    for (int64_t at = begin; at < end; at += Vectors * kLanes)
      combine_block<Rows, Vectors>(from, own, basis, at, to, ahead);
  }
  shared = ahead;
}

// out[r] = x[r] + sum over j of weights[r][j] * m[j]. out[r] may be x[r], and x may be null for 0.
template <class E>
void combine(const std::remove_const_t<E>* const* x, int64_t rows, Weights weights, const Block& m,
             E* const* out, Lookahead ahead = {}) {
  // Strips are four vectors wide, and some are three to make up the width, since a narrower one
  // mostly waits. Only 1, 2 and 5 vectors need such a strip. It comes first, so that an overlapping
  // vector shares its strip with its neighbour.
  const int64_t vectors = padded(m.width) / kLanes;
  const int64_t narrow = vectors == 1 ? 1 : vectors == 2 || vectors == 5 ? 2 : 0;
  const int64_t threes = (4 - (vectors - narrow) % 4) % 4;
  const int64_t first_three = narrow * kLanes, first_four = first_three + threes * 3 * kLanes;
  ahead.spread_over((rows + 2) / 3 * ((vectors + 3) / 4) * larger<int64_t>(1, m.rows));
  const auto strips = [&](auto each, int64_t begin, int64_t end) FF_INLINED {
    const auto run = [&](int64_t first, int64_t count, auto block) FF_INLINED {
      combine_strips<block.value, each.value>(x ? x + first : x, count, weights.from(first, 0), m,
                                              begin, end, out + first, ahead);
    };
    const int64_t whole = rows - rows % 3;
    if (whole) run(0, whole, Count<3>{});
    in_blocks<2>(
        rows, [&](int64_t first, auto block) FF_INLINED { run(first, block.value, block); }, whole);
  };
  if (narrow) narrow == 1 ? strips(Count<1>{}, 0, first_three) : strips(Count<2>{}, 0, first_three);
  if (threes) strips(Count<3>{}, first_three, first_four);
  // A span of m stays in L1 while the rows pass it.
  const int64_t span = rows <= 3 ? m.width : 4 * kLanes * (1 + kInL1 / (4 * kLanes) / (m.rows + 1));
  for (int64_t begin = first_four; begin < m.width; begin += span)
    strips(Count<4>{}, begin, smaller(begin + span, m.width));
}

}  // namespace
}  // namespace ff
