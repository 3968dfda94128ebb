// The two matrix products of a low-rank edit and of a head, on a few rows in any 32- or 16-bit
// type. Blocks of 3 x 4 keep 12 sums in the 16 registers of AVX2, enough to hide the latency of
// FMA. Rows are at least a vector wide, and their last vector may overlap the one before.
#pragma once

#include <type_traits>

#include "cpu/matrix.h"

namespace ff {
namespace {

constexpr int64_t kInL1 = 4096;  // floats of one operand, which leave room for the other to pass

// Memory that is needed next. A product asks for a little of it at each step, so that waiting for
// it and arithmetic overlap.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const View& view, int64_t first, int64_t count) {
    count = smaller(count, view.rows - first);
    if (count > 0 && is_dense(view))
      next_ = row_address(view, first), bytes_ = count * view.width * view.step;
  }

  void spread_over(int64_t steps) {
    if (bytes_) step_ = smaller<int64_t>(64, bytes_ / steps + 1);
  }
  FF_INLINE void advance() { __builtin_prefetch(next_, 0, 2), next_ += step_; }

 private:
  const char* next_ = reinterpret_cast<const char*>(&kInL1);
  int64_t bytes_ = 0, step_ = 0;
};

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
  // A ragged row's first vector is the one that overlaps.
  if (const uint32_t ragged = (end - begin) % kLanes) {
    add(begin, [live = lane_numbers() < ragged](Floats v) { return (Floats)((Ints)v & live); });
    begin += ragged;
  }
  const bool first = begin < kLanes;
  for (; begin < end; begin += kLanes) add(begin, [](Floats v) { return v; }), ahead.advance();

  // Every block shape adds in this order, so a row's result does not depend on its neighbours.
  Quad totals[kQuads];
  FF_UNROLL
  for (int q = 0; q < kQuads; ++q) totals[q] = sum_each(sums + 4 * q);
  FF_UNROLL
  for (int r = 0; r < Rows; ++r) {
    float* to = out.data + r * out.stride;
    const float* own = reinterpret_cast<float*>(totals) + r * kEach;
    if (first) memcpy(to, own, Columns * sizeof(float));
    for (int c = 0; !first && c < Columns; ++c) to[c] += own[c];
  }
}

template <int Columns, class E>
FF_APART void dot_columns(const E* const* x, int64_t rows, const Block& m, int64_t begin,
                          int64_t end, Totals out, Lookahead& shared) {
  Lookahead ahead = shared;
  const Block columns = m;
  in_blocks<Columns <= 2 ? 4 : 3>(rows, [&](int64_t r, auto block) FF_INLINED {
    dot_block<block.value, Columns>(x + r, columns, begin, end,
                                    {out.data + r * out.stride, out.stride}, ahead);
  });
  shared = ahead;
}

// out[r][c] = x[r] . m[c]
template <class E>
void dots(const E* const* x, int64_t rows, const Block& m, Totals out, Lookahead ahead = {}) {
  ahead.spread_over((rows + 2) / 3 * ((m.rows + 3) / 4) * (m.width / kLanes));
  constexpr int64_t kSpan = kInL1 / 4;
  const int64_t spans = (m.width / kLanes * kLanes + kSpan - 1) / kSpan;
  const int64_t span = spans > 1 ? padded((m.width - m.width % kLanes + spans - 1) / spans) : kSpan;
  for (int64_t begin = 0, end = span + m.width % kLanes; begin < m.width; begin = end, end += span)
    in_blocks<4>(m.rows, [&](int64_t c, auto block) {
      dot_columns<block.value>(x, rows, m.part(c, block.value), begin, smaller(end, m.width),
                               {out.data + c, out.stride}, ahead);
    });
}

// A small matrix of weights under any layout, and a row that is added as it is.
struct Weights {
  const float* data;
  int64_t row_stride, column_stride;
  const float* shift = nullptr;
};

// All is read before any is written, so the last vector may overlap even in place.
template <int Rows, int Vectors, class E>
FF_INLINE void combine_block(const E* const* x, Weights weights, Block m, int64_t at, E* const* out,
                             Lookahead& ahead) {
  const int64_t last = smaller<int64_t>((Vectors - 1) * kLanes, m.width - kLanes - at);
  const auto offset = [last](int v) { return v == Vectors - 1 ? last : v * kLanes; };
  Floats sums[Rows][Vectors] = {};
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
  if (x[0]) FF_UNROLL
  for (int r = 0; r < Rows; ++r) FF_UNROLL
  for (int v = 0; v < Vectors; ++v) sums[r][v] += load_floats(x[r] + at + offset(v));
  if (weights.shift) FF_UNROLL
  for (int r = 0; r < Rows; ++r) FF_UNROLL
  for (int v = 0; v < Vectors; ++v) sums[r][v] += load(weights.shift + at + offset(v));
  FF_UNROLL
  for (int r = 0; r < Rows; ++r) FF_UNROLL
  for (int v = 0; v < Vectors; ++v) store_floats(out[r] + at + offset(v), sums[r][v]);
}

// A strip of m stays in L1 while the rows pass it.
template <int Rows, int Vectors, class E>
FF_APART void combine_strips(const E* const* x, int64_t rows, const Weights& weights,
                             const Block& m, int64_t begin, int64_t end, E* const* out,
                             Lookahead& shared) {
  Lookahead ahead = shared;
  const Block basis = m;
  const int64_t span =
      Vectors < 4 || rows == Rows ? end : 4 * kLanes * (1 + kInL1 / (4 * kLanes) / (m.rows + 1));
  for (; begin < end; begin += span) {
    Weights own = weights;
    for (int64_t r = 0; r < rows; r += Rows, own.data += Rows * own.row_stride) {
      const E* from[Rows];
      E* to[Rows];
      FF_UNROLL
      for (int i = 0; i < Rows; ++i) from[i] = x ? x[r + i] : nullptr, to[i] = out[r + i];
      for (int64_t at = begin; at < smaller(begin + span, end); at += Vectors * kLanes)
        combine_block<Rows, Vectors>(from, own, basis, at, to, ahead);
    }
  }
  shared = ahead;
}

// out[r] = x[r] + sum over j of weights[r][j] * m[j]. out[r] may be x[r], and x may be null for 0.
template <class E>
void combine(const std::remove_const_t<E>* const* x, int64_t rows, Weights weights, const Block& m,
             E* const* out, Lookahead ahead = {}) {
  // Strips of three vectors make up for what fours leave, since a narrower one mostly waits. The
  // narrowest comes first, so that an overlapping vector shares its strip with its neighbour.
  const int64_t vectors = padded(m.width) / kLanes, narrow = vectors == 5  ? 2
                                                             : vectors < 3 ? vectors
                                                                           : 0;
  const int64_t threes = narrow * kLanes, fours = threes + ((narrow - vectors) & 3) * 3 * kLanes;
  ahead.spread_over((rows + 2) / 3 * ((vectors + 3) / 4) * larger<int64_t>(1, m.rows));
  const auto run = [&](int64_t first, int64_t count, auto block) FF_INLINED {
    Weights own = weights;
    own.data += first * weights.row_stride;
    const auto strips = [&](auto each, int64_t begin, int64_t end) FF_INLINED {
      if (begin < end)
        combine_strips<block.value, each.value>(x ? x + first : x, count, own, m, begin, end,
                                                out + first, ahead);
    };
    narrow == 1 ? strips(Count<1>{}, 0, threes) : strips(Count<2>{}, 0, threes);
    strips(Count<3>{}, threes, fours), strips(Count<4>{}, fours, m.width);
  };
  const int64_t whole = rows - rows % 3;
  if (whole) run(0, whole, Count<3>{});
  in_blocks<2>(
      rows, [&](int64_t first, auto block) FF_INLINED { run(first, block.value, block); }, whole);
}

inline void add_rows(float* sum, const float* a, const float* b, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) store(sum + i, load(a + i) + load(b + i));
}

}  // namespace
}  // namespace ff
