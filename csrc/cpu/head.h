// Smoothing with the head's own product made here, for few rows or a small head.
#pragma once

#include "cpu/smooth.h"

namespace ff {
namespace {

constexpr int64_t kWorthACopy = 256;  // rows for which aligning the weights pays

// Rows at a time: more where the weights outgrow L2, so that each read of them does more work.
inline int64_t rows_under(const Matrix& weight) {
  return weight.rows * weight.width <= 1 << 16 ? kTile : kFewRows / 2;
}

// out[r] = x[r] @ weight.T, in one pass over the weights. Rows of out are padded with 0.
inline void through_head(const float* const* x, int64_t rows, const View& weight, float* out) {
  constexpr int64_t kClasses = 16;
  const int64_t width = padded(weight.rows);
  for (int64_t row = 1; row <= rows; ++row) store(out + row * width - kLanes, Floats{});
  in_parallel(weight.rows, (rows + 4.0) * weight.width, [&](int64_t begin, int64_t end) {
    for (; begin < end; begin += kClasses) {
      const Matrix part(rows_of(weight, begin, smaller(kClasses, end - begin)));
      dots(x, rows, part, part.rows, out + begin, width);
    }
  });
}

// Fills rows of padded(rank) coordinates, and returns whether any row is to be moved.
// A row that is not gets only its first, which says so.
inline bool find_coordinates(const Tile& tile, int count, const Matrix& basis,
                             const Steering& steering, float* coordinates) {
  const int64_t stride = padded(basis.rows);
  const bool lazy = basis.rows > 2 && steering.threshold > 0 && !steering.edit_all;
  dots(tile.centered, count, basis, lazy ? 1 : basis.rows, clear(coordinates, count * stride),
       stride);
  const float* moved[kFewRows];
  int places[kFewRows], moving = 0;
  for (int i = 0; i < count; ++i)
    if (is_moved(coordinates[i * stride], steering))
      moved[moving] = tile.centered[i], places[moving++] = i;
  if (lazy && moving) {
    const Buffer<> found(moving, basis.rows);
    dots(moved, moving, basis, basis.rows, found, basis.rows);
    for (int i = 0; i < moving; ++i)
      memcpy(coordinates + places[i] * stride, found + i * basis.rows, basis.rows * sizeof(float));
  }
  return moving;
}

// If no row is moved they were not made, and are kept as 0.
inline void keep_directions(const Matrix& directions, const View& kept) {
  if (!kept.data) return;
  if (!directions.rows) clear(reinterpret_cast<float*>(kept.data), kept.rows * kept.width);
  for (int64_t j = 0; j < directions.rows; ++j) write_row(kept, j, directions[j]);
}

inline void add_bias(float* logits, int64_t rows, const Matrix& bias) {
  for (int64_t i = 0; bias && i < rows; ++i, logits += bias.width)
    add_rows(logits, logits, bias[0], bias.width);
}

// Reading the weights costs the most, so the rows and the basis go through them together.
inline void smooth_few_rows(const SmoothHead& job) {
  const int64_t rows = job.h.rows, width = padded(job.out.width), along = padded(job.basis.rows);
  const Matrix basis(job.basis), center(job.center), bias(job.bias);
  const Buffer<> coordinates(rows, along);
  Tile tile(job.h, center, rows);
  tile.read(0, rows);
  const bool moved = find_coordinates(tile, rows, basis, job.steering, coordinates);
  // Without noise the rows themselves are moved, which spares the basis its way through the head.
  const int64_t rank = moved && job.steering.noise != 0 ? basis.rows : 0;
  const Buffer<const float*> x(1, rows + rank);
  for (int64_t i = 0; i < rows + rank; ++i) x[i] = i < rows ? tile.raw[i] : basis[i - rows];
  const Buffer<> weights(1, basis.rows);
  for (int64_t i = 0; !rank && i < rows; ++i) {
    if (!is_moved(coordinates[i * along], job.steering)) continue;
    float* own = tile.spare(i);
    for (int64_t j = 0; j < basis.rows; ++j)
      weights[j] = job.steering.gain * coordinates[i * along + j];
    combine(&x[i], 1, {weights, 0, 1}, basis, &own);
    x[i] = own;
  }
  const Buffer<> logits(rows + rank, width);
  through_head(x, rows + rank, job.weight, logits);
  add_bias(logits, rows, bias);
  const Matrix directions(view_of(logits + rows * width, rank, width, width));
  keep_directions(directions, job.kept.directions);
  in_parallel(rows, cost_of_draws(job, rank), [&](int64_t begin, int64_t end) {
    Smoother(job, directions, basis.rows, job.kept)
        .smooth_rows(begin, end - begin, logits + begin * width, coordinates + begin * along);
  });
}

// The weights stay in cache, and h is read once.
inline void smooth_many_rows(const SmoothHead& job) {
  const Matrix basis(job.basis, true), center(job.center), bias(job.bias);
  const Matrix weight(job.weight, job.h.rows > kWorthACopy);
  const int64_t rank = basis.rows, classes = weight.rows, width = padded(classes);
  const Buffer<> products(rank, width);
  const Buffer<const float*> x(1, rank);
  for (int64_t j = 0; j < rank; ++j) x[j] = basis[j];
  through_head(x, rank, weight.view(), products);
  const Matrix directions(view_of(products, rank, width, width));
  keep_directions(directions, job.kept.directions);

  const int64_t size = rows_under(weight);
  const double cost = cost_of_draws(job, rank) + basis.width * (2.0 + rank + classes);
  in_parallel(job.h.rows, cost, [&](int64_t begin, int64_t end) {
    Smoother smoother(job, directions, rank, job.kept);
    Tile tile(job.h, center, size);
    const Buffer<> logits(size, width), coordinates(size, padded(rank));
    for (; begin < end; begin += size) {
      const int count = smaller(size, end - begin);
      for (int i = 1; i <= count; ++i) store(logits + i * width - kLanes, Floats{});
      tile.read(begin, count);
      dots(tile.raw, count, weight, classes, logits, width);
      add_bias(logits, count, bias);
      find_coordinates(tile, count, basis, job.steering, coordinates);
      smoother.smooth_rows(begin, count, logits, coordinates);
    }
  });
}

void smooth_head(const SmoothHead& job) {
  job.h.rows <= kFewRows ? smooth_few_rows(job) : smooth_many_rows(job);
}

}  // namespace
}  // namespace ff
