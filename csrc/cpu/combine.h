// x + weights @ m for a few rows x, with the blocks and the rows of `dots`.
#pragma once

#include <type_traits>

#include "cpu/lookahead.h"

namespace ff {
namespace {

constexpr int kCombinedRows = kManyRegisters ? 6 : 3;  // in a block

// A small matrix of weights under any layout, and a row that is added as it is.
struct Weights {
  Weights from(int64_t row, int64_t column) const {
    Weights rest = *this;
    rest.data += row * row_stride + (column >> paired) * column_stride;
    return rest;
  }

  const float* data;
  int64_t row_stride, column_stride;
  const float* shift = nullptr;
  // Terms go onto x in order, so that a first one can cancel it exactly, as erasing a column needs.
  // If `apart`, they are summed first, which rounds less where x is a long running total.
  bool apart = false;
  bool paired = false;  // each float stands for a Pair, of two columns
};

inline Weights paired_weights(const Rows<Bf16>& rows) {
  Weights weights{reinterpret_cast<const float*>(rows.data), rows.stride / 2, 1};
  weights.paired = true;
  return weights;
}

// All is read before any is written, so the last vector may overlap even in place.
template <int Height, int Vectors, class E, class M>
FF_INLINE void combine_block(const E* const* x, Weights weights, Rows<M> m, int64_t at,
                             E* const* out, Lookahead& ahead) {
  const int64_t last = smaller<int64_t>((Vectors - 1) * kLanes, m.width - kLanes - at);
  const auto offset = [last](int v) { return v == Vectors - 1 ? last : v * kLanes; };
  Floats sums[Height][Vectors] = {};
  if (x[0] && !weights.apart) FF_UNROLL
  for (int r = 0; r < Height; ++r) FF_UNROLL
  for (int v = 0; v < Vectors; ++v) sums[r][v] = load_floats(x[r] + at + offset(v));
  const M* basis = m.data + at;
  const float* weight = weights.data;
  for (int64_t left = m.rows; left--; basis += m.stride, weight += weights.column_stride) {
    Floats factor[Height];
    FF_UNROLL
    for (int r = 0; r < Height; ++r)
      factor[r] = (Floats)(Bits{} + load<uint32_t>(weight + r * weights.row_stride));
    FF_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats direction = load_floats(basis + offset(v));
      FF_UNROLL
      for (int r = 0; r < Height; ++r)
        multiply_add<std::is_same_v<M, Pair>>(sums[r][v], factor[r], direction);
    }
    ahead.advance();
  }
  if (x[0] && weights.apart) FF_UNROLL
  for (int r = 0; r < Height; ++r) FF_UNROLL
  for (int v = 0; v < Vectors; ++v) sums[r][v] += load_floats(x[r] + at + offset(v));
  if (weights.shift) FF_UNROLL
  for (int r = 0; r < Height; ++r) FF_UNROLL
  for (int v = 0; v < Vectors; ++v) sums[r][v] += load(weights.shift + at + offset(v));
  FF_UNROLL
  for (int r = 0; r < Height; ++r) FF_UNROLL
  for (int v = 0; v < Vectors; ++v) store_floats(out[r] + at + offset(v), sums[r][v]);
}

// Columns [begin, end) of rows whose count is a multiple of Height.
template <int Height, int Vectors, class E, class M>
FF_APART void combine_strips(const E* const* x, int64_t rows, const Weights& weights,
                             const Rows<M>& m, int64_t begin, int64_t end, E* const* out,
                             Lookahead& shared) {
  Lookahead ahead = shared;
  const Rows<M> basis = m;
  Weights own = weights;
  for (int64_t r = 0; r < rows; r += Height, own.data += Height * own.row_stride) {
    const E* from[Height];
    E* to[Height];
    FF_UNROLL
    for (int i = 0; i < Height; ++i) from[i] = x ? x[r + i] : nullptr, to[i] = out[r + i];
    for (int64_t at = begin; at < end; at += Vectors * kLanes)
      combine_block<Height, Vectors>(from, own, basis, at, to, ahead);
  }
  shared = ahead;
}

// out[r] = x[r] + sum over j of weights[r][j] * m[j]. out[r] may be x[r], and x may be null for 0.
template <class E, class M>
void combine(const std::remove_const_t<E>* const* x, int64_t rows, Weights weights,
             const Rows<M>& m, E* const* out, Lookahead ahead = {}) {
  // Strips are four vectors wide, and some are three to make up the width, since a narrower one
  // mostly waits. Only 1, 2 and 5 vectors need such a strip. It comes first, so that an overlapping
  // vector shares its strip with its neighbour.
  const int64_t vectors = padded(m.width) / kLanes;
  const int64_t narrow = vectors == 1 ? 1 : vectors == 2 || vectors == 5 ? 2 : 0;
  const int64_t threes = (4 - (vectors - narrow) % 4) % 4;
  const int64_t first_three = narrow * kLanes, first_four = first_three + threes * 3 * kLanes;
  ahead.spread_over(blocks_of(kCombinedRows, rows) * blocks_of(4, vectors) *
                    larger<int64_t>(1, m.rows));
  const auto strips = [&](auto each, int64_t begin, int64_t end) FF_INLINED {
    in_runs<kCombinedRows>(rows, [&](int64_t first, int64_t count, auto block) FF_INLINED {
      combine_strips<block.value, each.value>(x ? x + first : x, count, weights.from(first, 0), m,
                                              begin, end, out + first, ahead);
    });
  };
  if (narrow) narrow == 1 ? strips(Count<1>{}, 0, first_three) : strips(Count<2>{}, 0, first_three);
  if (threes) strips(Count<3>{}, first_three, first_four);
  // A span of m stays in L1 while the rows pass it.
  const int64_t span =
      rows <= kCombinedRows ? m.width : 4 * kLanes * (1 + kInL1 / (4 * kLanes) / (m.rows + 1));
  for (int64_t begin = first_four; begin < m.width; begin += span)
    strips(Count<4>{}, begin, smaller(begin + span, m.width));
}

}  // namespace
}  // namespace ff
