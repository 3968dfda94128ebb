// The two thin matrix products of a low-rank edit, on a few rows that are already in cache.
// Blocks of 3 x 4 keep 12 sums in the 16 registers of AVX2, enough to hide the latency of FMA.
#pragma once

#include "cpu/rows.h"

namespace ff {
namespace {

template <int Rows, int Columns>
void dot_block(const float* const* x, const float* m, int64_t m_stride, int64_t width, float* out,
               int64_t out_stride) {
  Floats sums[Rows][4] = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats row[Rows];
    FF_UNROLL
    for (int r = 0; r < Rows; ++r) row[r] = load(x[r] + i);
    FF_UNROLL
    for (int c = 0; c < Columns; ++c) {
      const Floats column = load(m + c * m_stride + i);
      FF_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][c] += row[r] * column;
    }
  }
  // Every block shape adds in this order, so a row's result does not depend on its neighbours.
  FF_UNROLL
  for (int r = 0; r < Rows; ++r) {
    Quad q[4];
    FF_UNROLL
    for (int c = 0; c < 4; ++c) q[c] = fold_to_quad(sums[r][c], kAdd);
    transpose(q);
    const Quad totals = (q[0] + q[1]) + (q[2] + q[3]);
    memcpy(out + r * out_stride, &totals, Columns * sizeof(float));
  }
}

// out[r][c] = x[r] . m[c], for the first `columns` rows of m.
inline void dots(const float* const* x, int64_t rows, const Matrix& m, int64_t columns, float* out,
                 int64_t out_stride) {
  in_blocks<4>(columns, [&](int64_t c, auto block_columns) {
    in_blocks<3>(rows, [&](int64_t r, auto block_rows) {
      dot_block<decltype(block_rows)::value, decltype(block_columns)::value>(
          x + r, m[c], m.stride, m.width, out + r * out_stride + c, out_stride);
    });
  });
}

// A small matrix of weights under any layout.
struct Weights {
  const float* data;
  int64_t row_stride, column_stride;
};

template <int Rows, int Vectors>
FF_INLINE void combine_block(const float* const* x, Weights weights, const float* m,
                             int64_t m_stride, int64_t rank, int64_t at, float* const* out) {
  Floats sums[Rows][Vectors];
  FF_UNROLL
  for (int r = 0; r < Rows; ++r) FF_UNROLL
  for (int v = 0; v < Vectors; ++v) sums[r][v] = load(x[r] + at + v * kLanes);
  const float *basis = m + at, *weight = weights.data;
  for (int64_t j = 0; j < rank; ++j, basis += m_stride, weight += weights.column_stride) {
    Floats factor[Rows];
    FF_UNROLL
    for (int r = 0; r < Rows; ++r) factor[r] = splat(weight[r * weights.row_stride]);
    FF_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats direction = load(basis + v * kLanes);
      FF_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] += factor[r] * direction;
    }
  }
  FF_UNROLL
  for (int r = 0; r < Rows; ++r) FF_UNROLL
  for (int v = 0; v < Vectors; ++v) store(out[r] + at + v * kLanes, sums[r][v]);
}

template <int Rows>
void combine_rows(const float* const* x, Weights weights, const float* m, int64_t m_stride,
                  int64_t rank, int64_t width, float* const* out) {
  const float* from[Rows];
  float* to[Rows];
  FF_UNROLL
  for (int r = 0; r < Rows; ++r) from[r] = x[r], to[r] = out[r];
  in_blocks<4>(width / kLanes, [&](int64_t v, auto vectors) __attribute__((always_inline)) {
    combine_block<Rows, decltype(vectors)::value>(from, weights, m, m_stride, rank, v * kLanes, to);
  });
}

// out[r] = x[r] + sum over j of weights[r][j] * m[j]. out[r] may be x[r].
inline void combine(const float* const* x, int64_t rows, Weights weights, const Matrix& m,
                    float* const* out) {
  in_blocks<3>(rows, [&](int64_t r, auto block_rows) {
    Weights own = weights;
    own.data += r * weights.row_stride;
    combine_rows<decltype(block_rows)::value>(x + r, own, m[0], m.stride, m.rows, m.width, out + r);
  });
}

inline void add_rows(float* sum, const float* a, const float* b, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) store(sum + i, load(a + i) + load(b + i));
}

}  // namespace
}  // namespace ff
