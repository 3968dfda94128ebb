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
  const int64_t size = m.width <= 128 ? 128 : rows <= 3 ? 8 : weights.paired ? 64 : 32;
  weights.apart = true;
  const auto each_part = [&](auto read) {
    for (int64_t j = 0; j < m.rows; j += size)
      combine(j ? out.rows : nullptr, out.count, weights.from(0, j),
              read(j, smaller(size, m.rows - j)), out.rows,
              j + size < m.rows ? Lookahead(m, j + size, size) : afterwards);
  };
  if constexpr (kHasPairs)
    if (weights.paired) {
      const Buffer<Pair> pairs(size / 2, spaced(m.width));
      return each_part(
          [&](int64_t j, int64_t n) { return join_pairs(as_stored<Bf16>(m, j, n), pairs); });
    }
  if (rows <= kCombinedRows && is_usable(m, Ends::ragged))
    return with_element(m.type, [&](auto element) {
      each_part([&](int64_t j, int64_t n) { return as_stored<decltype(element)>(m, j, n); });
    });
  const Reader parts(m, smaller(size, m.rows));
  each_part([&](int64_t j, int64_t n) { return parts.read(j, n); });
}

// Threads take rows, and each reads all of m.
template <class Use>
void multiply_by_rows(int64_t rows, Weights weights, const View& m, double cost_of_use, Use use) {
  const int64_t stride = spaced(m.width);
  in_parallel(rows, cost_of_use + m.rows * m.width, [&](int64_t begin, int64_t end) {
    const Buffer<> tile(smaller<int64_t>(kMostRows, end - begin), stride);
    each_tile(begin, end, [&](int64_t first, int64_t count) {
      const Addresses<float> out(tile, count, stride);
      multiply_tile(out, rows, weights.from(first, 0), m);
      use(first, out, stride);
    });
  });
}

// Threads take parts of m, each with sums of its own for every row.
template <class Use>
void multiply_by_parts(int64_t rows, Weights weights, const View& m, int64_t parts,
                       double cost_of_use, Use use) {
  const int64_t stride = spaced(m.width), each = rows * stride;
  const Buffer<> sums(parts, each);
  const auto edge = [&](int64_t part) {  // even, so that no Pair is split
    return part < parts ? part * m.rows / parts & ~1 : m.rows;
  };
  in_parallel(
      parts * rows, (1 + 4.0 / rows) * m.rows * m.width / parts, [&](int64_t begin, int64_t end) {
        for (int64_t part = begin / rows, top = part * rows; top < end; ++part, top += rows) {
          const int64_t from = edge(part), to = edge(part + 1);
          each_tile(larger(begin, top), smaller(end, top + rows), [&](int64_t at, int64_t count) {
            multiply_tile({sums + at * stride, count, stride}, rows, weights.from(at - top, from),
                          rows_of(m, from, to - from));
          });
        }
      });
  in_parallel(rows, cost_of_use + 4 * parts * m.width, [&](int64_t begin, int64_t end) {
    each_tile(begin, end, [&](int64_t first, int64_t count) {
      const Addresses<float> out(sums + first * stride, count, stride);
      for (int64_t i = 0; i < count; ++i)
        for (int64_t part = 1; part < parts; ++part)
          add_rows(out.rows[i], out.rows[i], out.rows[i] + part * each, m.width);
      use(first, out, stride);
    });
  });
}

// Calls use(first, tile, stride) with tiles of the product's rows, which it may overwrite.
template <class Use>
void multiply(int64_t rows, Weights weights, const View& m, double cost_of_use, Use use) {
  int64_t parts = 1;  // as many as keep their sums under a sixteenth of m
  while (m.dims == 1 && parts < 16 && 2 * parts * (rows + 4) <= m.rows / 16) parts *= 2;
  if (parts == 1) return multiply_by_rows(rows, weights, m, cost_of_use, use);
  multiply_by_parts(rows, weights, m, parts, cost_of_use, use);
}

}  // namespace
}  // namespace ff
