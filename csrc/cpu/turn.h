// Transposes between rows of floats and vectors that hold a row in each lane.
#pragma once

#include "cpu/simd.h"

namespace ff {
namespace {

constexpr int64_t kTurnSlack = 3;  // columns that `turn` may read and write past the last

// Four columns of kLanes rows, of which `row(i)` gives each.
template <class Row>
FF_INLINE void turn_four(Row row, Floats (&columns)[4]) {
  FF_UNROLL
  for (int i = 0; i < 4; ++i)
    columns[i] = join([&](int quad) { return load<Quad>(row(4 * quad + i)); });
  transpose(columns);
}

// All columns of those rows, written `stride` apart.
template <class Row>
FF_INLINE void turn_lanes(Row row, int64_t width, float* to, int64_t stride) {
  for (int64_t column = 0; column < width; column += 4) {
    Floats block[4];
    turn_four([&](int i) { return row(i) + column; }, block);
    FF_UNROLL
    for (int i = 0; i < 4; ++i) store(to + (column + i) * stride, block[i]);
  }
}

// The same for joined rows, whose count is rounded up to whole vectors.
FF_INLINE void turn(const float* from, int64_t rows, int64_t width, float* to, int64_t stride) {
  for (int64_t first = 0; first < rows; first += kLanes)
    turn_lanes([=](int i) { return from + (first + i) * width; }, width, to + first, stride);
}

// The reverse of `turn_four`.
template <class Row>
FF_INLINE void turn_back(Floats (&columns)[4], Row row) {
  transpose(columns);
  FF_UNROLL
  for (int i = 0; i < kLanes; ++i) store(row(i), load<Quad>(floats(columns + i % 4) + i / 4 * 4));
}

}  // namespace
}  // namespace ff
