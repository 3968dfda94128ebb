// A long product, weights @ m, on several threads and in an order that ignores their number.
#pragma once

#include "cpu/combine.h"

namespace ff {
namespace {

// out[r] = sum over j of weights[r][j] * m[j], in one pass over m, which may be in any dtype.
// `out` is part of `rows` rows, whose number and not its own decides the order of the sums.
inline void multiply_tile(const Addresses<float>& out, int64_t rows, Weights weights, const View& m,
                          Lookahead afterwards = {}) {
  // Under few rows m passes at memory speed, and hardware follows only a few streams.
  const int64_t size = m.width <= 128 ? 128 : rows <= 3 ? 8 : 32;
  const Reader parts(m, smaller(size, m.rows));
  for (int64_t j = 0; j < m.rows; j += size, weights.data += size * weights.column_stride)
    combine(j ? out.rows : nullptr, out.count, weights, parts.read(j, smaller(size, m.rows - j)),
            out.rows, j + size < m.rows ? Lookahead(m, j + size, size) : afterwards);
}

// Calls use(first, tile) with tiles of the product's rows, which it may overwrite.
template <class Use>
void multiply(int64_t rows, Weights weights, const View& m, double cost_of_use, Use use) {
  const int64_t stride = spaced(m.width);
  const auto each_tile = [](int64_t begin, int64_t end, auto body) {
    for (const int64_t size = even_tile(end - begin); begin < end; begin += size)
      body(begin, smaller(size, end - begin));
  };
  const auto fill = [&](float* tile, int64_t first, int64_t count, int64_t from, int64_t to) {
    const float* own = weights.data + first * weights.row_stride + from * weights.column_stride;
    multiply_tile({tile, count, stride}, rows, {own, weights.row_stride, weights.column_stride},
                  rows_of(m, from, to - from));
  };

  // With few rows, threads share out m instead. Each part of it then has sums of its own.
  int64_t parts = 1;
  while (parts < 16 && 2 * parts * 16 * (rows + 4) <= m.rows && m.dims == 1) parts *= 2;
  const Buffer<> sums(parts > 1 ? parts * rows : 0, stride);
  const double cost = (1.0 + 4.0 / rows) * m.rows * m.width / parts;
  in_parallel(parts > 1 ? parts * rows : 0, cost, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin / rows; part * rows < end; ++part)
      each_tile(larger(begin, part * rows), smaller(end, (part + 1) * rows),
                [&](int64_t at, int64_t count) {
                  fill(sums + at * stride, at - part * rows, count, part * m.rows / parts,
                       (part + 1) * m.rows / parts);
                });
  });
  in_parallel(rows, cost_of_use + (sums ? 4 * parts * m.width : cost),
              [&](int64_t begin, int64_t end) {
                const Buffer<> spare(sums ? 0 : smaller<int64_t>(kMostRows, end - begin), stride);
                each_tile(begin, end, [&](int64_t first, int64_t count) {
                  float* tile = sums ? sums + first * stride : spare;
                  if (!sums) fill(tile, first, count, 0, m.rows);
                  for (int64_t part = 1; part < parts; ++part)
                    for (float* row = tile; row < tile + count * stride; row += stride)
                      add_rows(row, row, row + part * rows * stride, m.width);
                  use(first, Addresses(tile, count, stride), stride);
                });
              });
}

}  // namespace
}  // namespace ff
