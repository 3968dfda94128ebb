// The gradient of smoothing, taken on to h and to the head.
#pragma once

#include "cpu/head_product.h"
#include "cpu/multiply.h"
#include "cpu/smooth_backward.h"

namespace ff {
namespace {

inline bool was_moved(const SmoothHeadBackward& job, int64_t row) {
  return is_moved(load<float>(row_address(job.coordinates, row)), job.steering);
}

// The rows reached the head through the projection, so their gradient goes back through it.
inline void project_back(const SmoothHeadBackward& job, const Block& basis, int64_t first,
                         const Addresses<float>& rows, int64_t stride) {
  Picked moved(first);
  for (int i = 0; i < rows.count; ++i) moved.add_if(was_moved(job, first + i), i, false);
  if (!moved.count) return;
  const Addresses<float> own = moved.of(rows.rows[0], stride);
  const Buffer<> weights(own.count, basis.rows);
  dots<float>(own.rows, own.count, basis, {weights, basis.rows});
  combine(own.rows, own.count, steer(job.steering, moved, basis.rows, {weights, basis.rows}), basis,
          own.rows);
}

// Whether the logits' gradient is rounded to bfloat16, as PyTorch's is, to be multiplied in pairs.
// Under a small head or very few rows that product is not what takes the time.
inline bool rounds_gradient(const SmoothHeadBackward& job) {
  return lies_in_pairs(job.weight) && job.of_h.type == Type::bf16 && outgrows_l2(job.weight) &&
         job.grad.rows > kCombinedRows;
}

inline void return_by_weights(const SmoothHeadBackward& job, const Block& of_logits) {
  bool moved = false;
  for (int64_t row = 0; row < of_logits.rows; ++row) moved |= was_moved(job, row);
  const Matrix basis(moved ? job.basis : View(), Ends::ragged);
  const auto finish = [&](int64_t first, const Addresses<float>& rows, int64_t stride) {
    project_back(job, basis, first, rows, stride);
    write_rows(job.of_h, first, rows.count, rows.rows[0], stride);
  };
  const Rounded rounded(rounds_gradient(job) ? of_logits : Block{});
  const Weights weights =
      rounded ? paired_weights(rounded) : Weights{of_logits.data, of_logits.stride, 1};
  multiply(of_logits.rows, weights, job.weight, job.weight.width * (2.0 * basis.rows + 4), finish);
}

struct ReturnOperands {
  explicit ReturnOperands(const SmoothHeadBackward& job)
      : basis(job.basis, Ends::ragged, true),
        directions(job.directions, Ends::padded, true),
        weight(job.weight, Ends::ragged, job.grad.rows > kWorthACopy) {}

  const Matrix basis, directions, weight;
};

// Unless it is `given`, the logits' gradient never leaves the cache.
inline void return_by_rows(const SmoothHeadBackward& job, const Block& given) {
  const int64_t size = rows_under(job.weight), width = padded(job.grad.width),
                rank = job.basis.rows;
  const bool direct = is_ready(job.of_h, Ends::ragged);
  const int64_t stride = direct ? row_stride(job.of_h) / 4 : spaced(job.weight.width);
  const auto give_back = [&](const ReturnOperands& m, int64_t begin, int64_t end) {
    Spreader spreader(job, m.directions);
    const Buffer<> spread(given ? 0 : size, width), spare(direct ? 0 : size, stride);
    for (; begin < end; begin += size) {
      const int64_t count = smaller(size, end - begin);
      if (!given) spreader.spread_rows(begin, count, spread, nullptr);
      const Addresses<float> rows(
          direct ? reinterpret_cast<float*>(row_address(job.of_h, begin)) : spare, count, stride);
      multiply_tile(rows, job.grad.rows, {given ? given[begin] : spread, width, 1}, m.weight.view(),
                    {job.of_h, direct ? begin + size : begin, size});
      project_back(job, m.basis, begin, rows, stride);
      if (!direct) write_rows(job.of_h, begin, count, spare, stride);
    }
  };
  const double products = job.weight.width * (job.weight.rows + 2.0 * rank);
  in_parallel_with<ReturnOperands>(job, products, job.grad.rows,
                                   cost_of_draws(job, rank) + products, give_back);
}

// of_logits.T @ h + of_directions.T @ basis, in float32: along the basis the two terms cancel.
inline void weight_gradient(const SmoothHeadBackward& job, const Block& of_logits,
                            const Block& of_directions) {
  const Matrix basis(job.basis, Ends::ragged);
  const auto finish = [&](int64_t first, const Addresses<float>& rows, int64_t stride) {
    combine(rows.rows, rows.count, {of_directions.data + first, 1, of_directions.stride}, basis,
            rows.rows, {job.of_weight, first, rows.count});
    write_rows(job.of_weight, first, rows.count, rows.rows[0], stride);
  };
  multiply(job.weight.rows, {of_logits.data, 1, of_logits.stride}, job.h,
           basis.width * (basis.rows + 4.0), finish);
}

inline void bias_gradient(const View& of_bias, const Block& of_logits) {
  const float one = 1;
  multiply(
      1, {&one, 0, 0}, of_logits.view(), 0,
      [&](int64_t, const Addresses<float>& sums, int64_t) { write_row(of_bias, 0, sums.rows[0]); });
}

void smooth_head_backward(const SmoothHeadBackward& job) {
  const int64_t rows = job.grad.rows, classes = job.grad.width, width = padded(classes);
  const bool by_weights = goes_by_weights(rows, job.weight) || rounds_gradient(job);
  const bool trained = job.of_weight.data || job.of_bias.data;
  if (!by_weights && !trained) return job.of_h.data ? return_by_rows(job, {}) : void();
  const int64_t rank = job.of_weight.data ? job.basis.rows : 0;
  const Buffer<> found(rows + rank, width);
  SmoothBackward spread = job;
  spread.out = view_of(found, rows, classes, width);
  prepare_pages(spread.out), clear_padding(found, rows, width);
  if (rank) spread.of_directions = view_of(found + rows * width, rank, classes, width);
  smooth_backward(spread);
  const Block of_logits{found, rows, width, width};
  if (job.of_h.data)
    by_weights ? return_by_weights(job, of_logits) : return_by_rows(job, of_logits);
  if (job.of_weight.data) weight_gradient(job, of_logits, {of_logits[rows], rank, width, width});
  if (job.of_bias.data) bias_gradient(job.of_bias, of_logits);
}

}  // namespace
}  // namespace ff
