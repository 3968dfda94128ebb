// Smoothing with the head's own product made here, for few rows or a small head.
// Many rows under a large head are a large matrix product, which BLAS does better.
#pragma once

#include "cpu/smooth.h"

namespace ff {
namespace {

// out[r] = x[r] @ weight.T, in one pass over the weights. Rows of out are padded with 0.
inline void through_head(const float* const* x, int64_t rows, const View& weight, float* out) {
  constexpr int64_t kClasses = 16;
  const int64_t width = padded(weight.rows);
  for (int64_t row = 1; row <= rows; ++row) store(out + row * width - kLanes, Floats{});
  in_parallel(weight.rows, (rows + 4.0) * weight.width, [&](int64_t begin, int64_t end) {
    for (View part = weight; begin < end; begin += kClasses) {
      part.data = row_address(weight, begin), part.rows = smaller(kClasses, end - begin);
      dots(x, rows, Matrix(part), part.rows, out + begin, width);
    }
  });
}

// Fills `coordinates [rows, rank]`, and returns whether any row is to be moved.
inline bool find_coordinates(const SmoothHead& job, const Matrix& basis, float* coordinates) {
  const Matrix center(job.center);
  const int64_t rows = job.h.rows, rank = basis.rows;
  Tile tile(job.h, center, rows);
  for (int64_t first = 0; first < rows; first += kTile) {
    const int count = smaller<int64_t>(kTile, rows - first);
    tile.read(first, count);
    dots(tile.centered, count, basis, rank, coordinates + first * rank, rank);
  }
  bool moved = job.steering.edit_all;
  for (int64_t i = 0; i < rows; ++i)
    moved |= is_gated(__builtin_fabsf(coordinates[i * rank]), job.steering);
  return moved;
}

// Rows of `to` past those of `from` become 0.
inline void copy(const View& from, const View& to) {
  const Buffer<> row(1, padded(to.width));
  for (int64_t i = 0; i < to.rows; ++i) {
    i < from.rows ? read_row(from, i, row) : void(memset(row, 0, padded(to.width) * sizeof(float)));
    write_row(to, i, row);
  }
}

// Reading the weights costs the most, so the rows and the basis go through them together.
inline void smooth_few_rows(const SmoothHead& job) {
  const int64_t rows = job.h.rows, d = job.h.width, classes = job.out.width,
                width = padded(classes);
  // A single draw is edited first, and needs no directions. Nor do rows of which none is gated.
  const bool kept = job.logits.data, single = job.samples == 1 && !kept;
  const Matrix basis(single ? View() : job.basis), bias(job.bias);
  const Buffer<> coordinates(rows, basis.rows);
  const int64_t rank = !single && find_coordinates(job, basis, coordinates) ? basis.rows : 0;
  const Buffer<> features(rows, spaced(d)), products(rows + rank, width);
  const Buffer<const float*> x(1, rows + rank);
  for (int64_t i = 0; i < rows + rank; ++i)
    x[i] = i < rows ? features + i * spaced(d) : basis[i - rows];
  for (int64_t i = 0; i < rows; ++i) read_row(job.h, i, features + i * spaced(d));
  if (single) {
    const View own = view_of(features, rows, d, spaced(d));
    edit({own, own, job.basis, job.basis, job.center, View(), View(), job.steering});
  }
  through_head(x, rows + rank, job.weight, products);
  for (int64_t i = 0; bias && i < rows; ++i)
    add_rows(products + i * width, products + i * width, bias[0], width);
  const View logits = view_of(products, rows, classes, width);
  const View along = view_of(coordinates, rows, basis.rows, basis.rows);
  const View directions = view_of(products + rows * width, rank, classes, width);
  if (kept)
    copy(logits, job.logits), copy(along, job.coordinates), copy(directions, job.directions);
  if (!rank) return aggregate({job.out, logits, job.pooling});
  smooth_logits({job, logits, along, directions});
}

// The weights stay in cache, and h is read once.
inline void smooth_many_rows(const SmoothHead& job) {
  const Matrix basis(job.basis, true), weight(job.weight, true), center(job.center), bias(job.bias);
  const int64_t rank = basis.rows, classes = weight.rows, width = padded(classes);
  const Buffer<> products(rank, width);
  const Buffer<const float*> x(1, rank);
  for (int64_t j = 0; j < rank; ++j) x[j] = basis[j];
  through_head(x, rank, job.weight, products);
  const Matrix directions(view_of(products, rank, width, width));

  const double cost = Smoother::cost(job, rank) + basis.width * (2.0 + rank + classes);
  in_parallel(job.h.rows, cost, [&](int64_t begin, int64_t end) {
    Smoother smoother(job, directions);
    Tile tile(job.h, center, end - begin);
    const Buffer<> logits(kTile, width), coordinates(kTile, rank);
    for (; begin < end; begin += kTile) {
      const int count = smaller<int64_t>(kTile, end - begin);
      for (int i = 1; i <= count; ++i) store(logits + i * width - kLanes, Floats{});
      tile.read(begin, count);
      dots(tile.raw, count, weight, classes, logits, width);
      dots(tile.centered, count, basis, rank, coordinates, rank);
      for (int i = 0; i < count; ++i) {
        float* own = logits + i * width;
        if (bias) add_rows(own, own, bias[0], width);
        smoother.smooth_row(begin + i, own, coordinates + i * rank);
      }
    }
  });
}

// One pass over the weights, in their own dtype. Threads take columns, so sums keep their order.
void head_backward(const HeadBackward& job) {
  constexpr int64_t kColumns = 256, kClasses = 16;
  const Matrix grad(job.grad);
  const int64_t rows = grad.rows, d = job.out.width, classes = job.weight.rows;
  const double cost = (rows + 4.0) * classes * kColumns;
  in_parallel((d + kColumns - 1) / kColumns, cost, [&](int64_t begin, int64_t end) {
    const int64_t first = begin * kColumns, width = smaller(end * kColumns, d) - first;
    const Buffer<> sums(rows, spaced(width));
    const Buffer<float*> own(1, rows);
    memset(sums, 0, rows * spaced(width) * sizeof(float));
    for (int64_t i = 0; i < rows; ++i) own[i] = sums + i * spaced(width);
    View part = job.weight, out = job.out;
    part.width = out.width = width, out.data += first * out.step;
    for (int64_t c = 0; c < classes; c += kClasses) {
      part.data = row_address(job.weight, c) + first * part.step;
      part.rows = smaller(kClasses, classes - c);
      combine(own, rows, {grad[0] + c, grad.stride, 1}, Matrix(part), own);
    }
    for (int64_t i = 0; i < rows; ++i) write_row(out, i, own[i]);
  });
}

void smooth_head(const SmoothHead& job) {
  job.h.rows <= kFewRows ? smooth_few_rows(job) : smooth_many_rows(job);
}

}  // namespace
}  // namespace ff
