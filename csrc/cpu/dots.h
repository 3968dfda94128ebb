// x @ m.T for a few rows x, each side in float32 or 16 bits.
// A block's sums fill three quarters of the registers, enough to hide the latency of FMA.
// Rows are at least a vector wide, and their last vector may overlap the one before.
#pragma once

#include "cpu/lookahead.h"

namespace ff {
namespace {

// Where a product's results go.
struct Totals {
  float* data;
  int64_t stride;
};

constexpr int kDotColumns = kManyRegisters ? 6 : 4;

constexpr int dot_rows(int columns) {
  return kManyRegisters ? (columns <= 4 ? 6 : 4) : (columns <= 2 ? 4 : 3);
}

template <class E, class M>
constexpr int kDotStep = kPaired<E, M> ? 2 * kLanes : kLanes;  // elements in a vector

// Adds to `out`, unless `begin` is 0.
template <int Height, int Columns, class E, class M>
FF_INLINE void dot_block(const E* const* x, Rows<M> m, int64_t begin, int64_t end, Totals out,
                         Lookahead& ahead) {
  constexpr int kEach = Columns == 3 ? 4 : Columns, kQuads = (Height * kEach + 3) / 4;
  constexpr int kStep = kDotStep<E, M>;
  Floats sums[4 * kQuads] = {};
  const auto add = [&](int64_t i, auto keep) FF_INLINED {
    const auto fetch = [&](auto* from) FF_INLINED {
      return keep(kPaired<E, M> ? load(from + i) : load_floats(from + i));
    };
    Floats row[Height];
    FF_UNROLL
    for (int r = 0; r < Height; ++r) row[r] = fetch(x[r]);
    FF_UNROLL
    for (int c = 0; c < Columns; ++c) {
      const Floats column = fetch(m[c]);
      FF_UNROLL
      for (int r = 0; r < Height; ++r)
        multiply_add<kPaired<E, M>>(sums[r * kEach + c], row[r], column);
    }
  };
  const int64_t whole = end - end % kStep;
  for (int64_t i = begin; i < whole; i += kStep)
    add(i, [](Floats v) { return v; }), ahead.advance();
  if (whole < end) {
    const uint32_t stale = whole + kStep - end;
    const Bits first = lane_numbers() * (kStep / kLanes);
    Ints fresh = first >= stale;
    if (kPaired<E, M>) fresh |= (first + 1 == stale) & ~0xFFFF;
    add(end - kStep, [=](Floats v) { return (Floats)((Ints)v & fresh); });
  }

  // Every block shape adds in this order, so a row's result does not depend on its neighbours.
  Quad totals[kQuads];
  FF_UNROLL
  for (int q = 0; q < kQuads; ++q) totals[q] = sum_each(sums + 4 * q);
  FF_UNROLL
  for (int r = 0; r < Height; ++r) {
    float* to = out.data + r * out.stride;
    const float* own = reinterpret_cast<float*>(totals) + r * kEach;
    if (!begin) memcpy(to, own, Columns * sizeof(float));
    for (int c = 0; begin && c < Columns; ++c) to[c] += own[c];
  }
}

// For an m whose rows are a multiple of Columns.
template <int Columns, class E, class M>
FF_APART void dot_columns(const E* const* x, int64_t rows, const Rows<M>& m, int64_t begin,
                          int64_t end, Totals out, Lookahead& shared) {
  Lookahead ahead = shared;
  const Rows<M> all = m;
  for (int64_t c = 0; c < all.rows; c += Columns)
    in_runs<dot_rows(Columns)>(rows, [&](int64_t first, int64_t count, auto block) FF_INLINED {
      for (int64_t r = first; r < first + count; r += block.value)
        dot_block<block.value, Columns>(x + r, all.part(c, Columns), begin, end,
                                        {out.data + r * out.stride + c, out.stride}, ahead);
    });
  shared = ahead;
}

// out[r][c] = x[r] . m[c]
template <class E, class M>
void dots(const E* const* x, int64_t rows, const Rows<M>& m, Totals out, Lookahead ahead = {}) {
  constexpr int kStep = kDotStep<E, M>;
  ahead.spread_over(blocks_of(dot_rows(smaller<int64_t>(m.rows, kDotColumns)), rows) *
                    blocks_of(kDotColumns, m.rows) * (m.width / kStep));
  const int64_t spans = blocks_of(kInL1 / sizeof(M), m.width);  // so that a block of m stays in L1
  const int64_t span = spans > 1 ? kStep * blocks_of(kStep * spans, m.width) : m.width;
  for (int64_t begin = 0; begin < m.width; begin += span)
    in_runs<kDotColumns>(m.rows, [&](int64_t c, int64_t count, auto block) FF_INLINED {
      dot_columns<block.value>(x, rows, m.part(c, count), begin, smaller(begin + span, m.width),
                               {out.data + c, out.stride}, ahead);
    });
}

}  // namespace
}  // namespace ff
