// The gradient of smoothing, taken on through the head and the projection to h, for few rows or a
// small head.
#pragma once

#include "cpu/head.h"
#include "cpu/smooth_backward.h"

namespace ff {
namespace {

// out[r] = grad[r] @ weight, in one pass over the weights, in their own dtype. Threads take
// columns, so sums keep their order.
inline void back_through_head(const Matrix& grad, const View& weight, const float* zeros,
                              float* const* out, bool cached) {
  constexpr int64_t kColumns = 256, kClasses = 24;  // a block of weights that fits in L1
  const int64_t rows = grad.rows, d = weight.width, classes = weight.rows;
  const double cost = (rows + 4.0) * classes * kColumns;
  in_parallel((d + kColumns - 1) / kColumns, cost, [&](int64_t begin, int64_t end) {
    // Weights that come from memory are best read in long runs.
    for (const int64_t span = cached ? 1 : end - begin; begin < end; begin += span) {
      const float* start[kFewRows];
      float* own[kFewRows];
      for (int64_t i = 0; i < rows; ++i) start[i] = zeros, own[i] = out[i] + begin * kColumns;
      View columns = weight;
      columns.data += begin * kColumns * weight.step;
      columns.width = smaller(span * kColumns, d - begin * kColumns);
      for (int64_t c = 0; c < classes; c += kClasses) {
        const Matrix part(rows_of(columns, c, smaller(kClasses, classes - c)));
        combine(c ? own : start, rows, {grad[0] + c, grad.stride, 1}, part, own);
      }
    }
  });
}

inline bool was_moved(const SmoothHeadBackward& job, int64_t row) {
  return is_moved(load<float>(row_address(job.coordinates, row)), job.steering);
}

// One thread's state: writes the gradient of h for some rows, from that of their logits.
class Returner {
 public:
  Returner(const SmoothHeadBackward& job, const View& weight, const Matrix& basis, int64_t capacity)
      : job_(job),
        weight_(weight),
        basis_(basis),
        stride_(spaced(weight.width)),
        rows_(capacity + 1, stride_),
        weights_(capacity, basis.rows),
        zeros_(clear(rows_ + capacity * stride_, stride_)) {}

  void return_rows(int64_t first, const Matrix& of_logits) {
    float *own[kFewRows], *moved[kFewRows];
    int64_t moving = 0;
    for (int64_t i = 0; i < of_logits.rows; ++i) {
      own[i] = rows_ + i * stride_;
      if (was_moved(job_, first + i)) moved[moving++] = own[i];
    }
    back_through_head(of_logits, weight_, zeros_, own, job_.grad.rows > kFewRows);
    if (const int64_t rank = basis_.rows; moving) {
      dots(moved, moving, basis_, rank, weights_, rank);
      for (int64_t i = 0; i < moving * rank; ++i) weights_[i] *= job_.steering.gain;
      combine(moved, moving, {weights_, rank, 1}, basis_, moved);
    }
    for (int64_t i = 0; i < of_logits.rows; ++i) write_row(job_.of_h, first + i, own[i]);
  }

 private:
  const SmoothHeadBackward& job_;
  const View& weight_;
  const Matrix& basis_;
  const int64_t stride_;
  const Buffer<> rows_, weights_;
  const float* const zeros_;
};

// Threads take the rows' draws, and then the weights' columns.
inline void return_few_rows(SmoothHeadBackward job) {
  const int64_t rows = job.out.rows, classes = job.out.width;
  const Buffer<> own(job.out.data ? 0 : rows, padded(classes));
  if (!job.out.data) {
    job.out = view_of(own, rows, classes, padded(classes));
    smooth_backward(job);
  }
  bool moved = false;
  for (int64_t row = 0; row < rows; ++row) moved |= was_moved(job, row);
  const Matrix basis(moved ? job.basis : View());
  Returner(job, job.weight, basis, rows).return_rows(0, Matrix(job.out));
}

// Unless the caller wants it, the logits' gradient never leaves the cache.
inline void return_many_rows(const SmoothHeadBackward& job) {
  const Matrix basis(job.basis, true), directions(job.directions, true), weight(job.weight, true);
  const View weights = weight.view();
  const int64_t size = rows_under(weight), stride = spaced(job.grad.width);
  const double cost =
      cost_of_draws(job, basis.rows) + weight.width * (weight.rows + 2.0 * basis.rows);
  in_parallel(job.grad.rows, cost, [&](int64_t begin, int64_t end) {
    Spreader spreader(job, directions);
    Returner returner(job, weights, basis, size);
    const Buffer<> of_logits(size, stride);
    for (; begin < end; begin += size) {
      const int64_t count = smaller(size, end - begin);
      for (int64_t i = 0; i < count; ++i) {
        float* own = of_logits + i * stride;
        if (job.out.data)
          read_row(job.out, begin + i, own);
        else
          spreader.spread_row(begin + i, own, nullptr);
      }
      returner.return_rows(begin, Matrix(view_of(of_logits, count, directions.width, stride)));
    }
  });
}

void smooth_head_backward(const SmoothHeadBackward& job) {
  if (job.out.data) smooth_backward(job);
  if (job.of_h.data) job.grad.rows <= kFewRows ? return_few_rows(job) : return_many_rows(job);
}

}  // namespace
}  // namespace ff
