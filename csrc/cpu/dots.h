// x @ m.T for a few rows x, in float32 or 16 bits.
// Blocks of 3 x 4 keep 12 sums in the 16 registers of AVX2, enough to hide the latency of FMA.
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

// Adds to `out`, unless `begin` is 0.
template <int Rows, int Columns, class E>
FF_INLINE void dot_block(const E* const* x, Block m, int64_t begin, int64_t end, Totals out,
                         Lookahead& ahead) {
  constexpr int kEach = Columns == 3 ? 4 : Columns, kQuads = (Rows * kEach + 3) / 4;
  Floats sums[4 * kQuads] = {};
  const auto add = [&](int64_t i, auto keep) FF_INLINED {
    Floats row[Rows];
    FF_UNROLL
    for (int r = 0; r < Rows; ++r) row[r] = keep(load_floats(x[r] + i));
    FF_UNROLL
    for (int c = 0; c < Columns; ++c) {
      const Floats column = keep(load(m[c] + i));
      FF_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r * kEach + c] += row[r] * column;
    }
  };
  const int64_t whole = end - end % kLanes;
  for (int64_t i = begin; i < whole; i += kLanes)
    add(i, [](Floats v) { return v; }), ahead.advance();
  if (whole < end) {
    const Ints fresh = lane_numbers() >= static_cast<uint32_t>(whole + kLanes - end);
    add(end - kLanes, [=](Floats v) { return (Floats)((Ints)v & fresh); });
  }

  // Every block shape adds in this order, so a row's result does not depend on its neighbours.
  Quad totals[kQuads];
  FF_UNROLL
  for (int q = 0; q < kQuads; ++q) totals[q] = sum_each(sums + 4 * q);
  FF_UNROLL
  for (int r = 0; r < Rows; ++r) {
    float* to = out.data + r * out.stride;
    const float* own = reinterpret_cast<float*>(totals) + r * kEach;
    if (!begin) memcpy(to, own, Columns * sizeof(float));
    for (int c = 0; begin && c < Columns; ++c) to[c] += own[c];
  }
}

// For an m whose rows are a multiple of Columns.
template <int Columns, class E>
FF_APART void dot_columns(const E* const* x, int64_t rows, const Block& m, int64_t begin,
                          int64_t end, Totals out, Lookahead& shared) {
  Lookahead ahead = shared;
  const Block all = m;
  const auto each_block = [&](int64_t first, int64_t last, auto block) FF_INLINED {
    for (int64_t c = 0; c < all.rows; c += Columns)
      for (int64_t r = first; r < last; r += block.value)
        dot_block<block.value, Columns>(x + r, all.part(c, Columns), begin, end,
                                        {out.data + r * out.stride + c, out.stride}, ahead);
  };
  constexpr int kRows = Columns <= 2 ? 4 : 3;
  const int64_t whole = rows - rows % kRows;
  if (whole) each_block(0, whole, Count<kRows>{});
  in_blocks<kRows - 1>(
      rows, [&](int64_t r, auto block) FF_INLINED { each_block(r, r + block.value, block); },
      whole);
  shared = ahead;
}

// Whether `combine` with m turned is faster. Here each sum ends in a fold of its lanes, which takes
// as long as 32 more columns. There the lanes past m's last row are wasted.
inline bool is_better_turned(const View& m) {
  return m.rows > 2 * kLanes && m.width <= 256 && (padded(m.rows) - m.rows) * m.width < 32 * m.rows;
}

// out[r][c] = x[r] . m[c]
template <class E>
void dots(const E* const* x, int64_t rows, const Block& m, Totals out, Lookahead ahead = {}) {
  ahead.spread_over((rows + 2) / 3 * ((m.rows + 3) / 4) * (m.width / kLanes));
  const int64_t spans = 1 + (m.width - 1) / (kInL1 / 4);  // so that four rows of m stay in L1
  const int64_t span = spans > 1 ? padded(m.width / spans + 1) : m.width;
  const int64_t whole = m.rows - m.rows % 4;
  for (int64_t begin = 0; begin < m.width; begin += span) {
    const auto run = [&](int64_t c, int64_t count, auto block) FF_INLINED {
      dot_columns<block.value>(x, rows, m.part(c, count), begin, smaller(begin + span, m.width),
                               {out.data + c, out.stride}, ahead);
    };
    if (whole) run(0, whole, Count<4>{});
    in_blocks<3>(
        m.rows, [&](int64_t c, auto block) FF_INLINED { run(c, block.value, block); }, whole);
  }
}

}  // namespace
}  // namespace ff
