// CONFUSE's loss and its gradient; fastforget/ops/confusion.py has the formulas.
#pragma once

#include "cpu/kernels.h"
#include "cpu/rows.h"
#include "cpu/softmax.h"

namespace ff {
namespace {

constexpr int64_t kNarrow = 48;  // up to this many classes, a lane holds a row and not a class

// kLanes rows, turned so that each vector holds one class.
class Columns {
 public:
  explicit Columns(const View& logits) : logits_(logits), classes_(logits.width) {}

  void read(int64_t first, int64_t count) {
    for (int64_t r = 0; r < kLanes; ++r) read_row(logits_, first + smaller(r, count - 1), rows_[r]);
    turn(&rows_[0][0], kNarrow, data(), kLanes, kLanes, classes_);
  }

  void write(const View& to, int64_t first, int64_t count) {
    turn(data(), kLanes, &rows_[0][0], kNarrow, classes_, kLanes);
    for (int64_t r = 0; r < count; ++r) write_row(to, first + r, rows_[r]);
  }

  float* data() { return reinterpret_cast<float*>(columns); }

  Floats columns[kNarrow] = {};

 private:
  static FF_INLINE void turn(const float* from, int64_t from_stride, float* to, int64_t to_stride,
                             int64_t height, int64_t width) {
    for (int64_t r = 0; r < height; r += 4)
      for (int64_t c = 0; c < width; c += 4) {
        Quad block[4];
        FF_UNROLL for (int i = 0; i < 4; ++i) block[i] = load<Quad>(from + (r + i) * from_stride + c);
        transpose(block);
        FF_UNROLL for (int i = 0; i < 4; ++i) store(to + (c + i) * to_stride + r, block[i]);
      }
  }

  const View& logits_;
  const int64_t classes_;
  float rows_[kLanes][kNarrow] = {};
};

// Sums over rows of logsumexp(z) - z[label], and of logsumexp(z) - mean(z).
struct Errors {
  double right, all;
};

inline Errors narrow_errors(const Confusion& job, int64_t begin, int64_t end) {
  const int64_t classes = job.logits.width;
  Columns tile(job.logits);
  Floats right{}, all{};
  for (; begin < end; begin += kLanes) {
    const int64_t count = smaller<int64_t>(kLanes, end - begin);
    tile.read(begin, count);
    Floats peak = splat(kLowest), total{}, own{};
    for (int64_t c = 0; c < classes; ++c) peak = larger(tile.columns[c], peak), total += tile.columns[c];
    for (int64_t r = 0; r < count; ++r) own[r] = tile.columns[job.labels[begin + r]][r];
    const Floats spread = logarithm(exponentiate_all(tile.data(), classes, peak));
    const Ints live = lane_numbers() < static_cast<uint32_t>(count);
    right += live ? peak - own + spread : Floats{};
    all += live ? peak - total / static_cast<float>(classes) + spread : Floats{};
    scatter<Type::f32>(reinterpret_cast<char*>(job.log_sums + begin), 4, count, peak + spread);
  }
  return {reduce(right, kAdd), reduce(all, kAdd)};
}

inline Errors wide_errors(const Confusion& job, int64_t begin, int64_t end) {
  const int64_t classes = job.logits.width, width = padded(classes);
  const Buffer<> z(1, width);
  Errors sums = {0, 0};
  for (int64_t row = begin; row < end; ++row) {
    read_row(job.logits, row, z);
    Floats total{};
    for (int64_t i = 0; i < width; i += kLanes) total += load(z + i);
    mask_padding(z, classes);
    const float peak = peak_of(z, width), spread = __builtin_logf(sum_exp(z, width, peak));
    job.log_sums[row] = peak + spread;
    sums.right += peak - z[job.labels[row]] + spread;
    sums.all += peak - reduce(total, kAdd) / classes + spread;
  }
  return sums;
}

// Calls body(block, begin, end) on fixed blocks of rows, so that sums ignore the thread count.
template <class Body>
void each_row_block(const View& logits, int64_t block_rows, Body body) {
  const double cost = block_rows * (20.0 * logits.width + 100);
  in_parallel((logits.rows + block_rows - 1) / block_rows, cost, [&](int64_t first, int64_t last) {
    for (int64_t block = first; block < last; ++block)
      body(block, block * block_rows, smaller((block + 1) * block_rows, logits.rows));
  });
}

FF_INLINE int64_t rows_a_block(const View& logits) { return logits.width <= kNarrow ? 128 : 8; }

void confusion_forward(const Confusion& job) {
  const int64_t rows = job.logits.rows, classes = job.logits.width, size = rows_a_block(job.logits);
  const Buffer<Errors> blocks(1, rows / size + 1);
  each_row_block(job.logits, size, [&](int64_t block, int64_t begin, int64_t end) {
    blocks[block] = classes <= kNarrow ? narrow_errors(job, begin, end) : wide_errors(job, begin, end);
  });
  double right = 0, all = 0;
  for (int64_t block = 0; block * size < rows; ++block)
    right += blocks[block].right / rows, all += blocks[block].all / rows;
  const double wrong = (classes * all - right) / (classes - 1), sign = (right > wrong) - (right < wrong);
  job.result[0] = __builtin_log1p(__builtin_exp(-right)) + __builtin_log1p(__builtin_exp(-wrong)) +
                  __builtin_fabs(right - wrong);
  job.result[1] = sign - 1 / (1 + __builtin_exp(right));
  job.result[2] = -sign - 1 / (1 + __builtin_exp(wrong));
}

void confusion_backward(const Confusion& job) {
  const int64_t classes = job.logits.width;
  const float right = job.scale * job.result[1] / job.logits.rows;
  const float wrong = job.scale * job.result[2] / job.logits.rows, each = wrong / (classes - 1);
  each_row_block(job.logits, rows_a_block(job.logits), [&](int64_t, int64_t begin, int64_t end) {
    if (classes > kNarrow) {
      const Buffer<> z(1, padded(classes));
      for (int64_t row = begin; row < end; ++row) {
        exponentiate_all(ready_row(job.logits, row, z), padded(classes) / kLanes,
                         splat(job.log_sums[row]), z, right + wrong, -each);
        z[job.labels[row]] += each - right;
        write_row(job.gradient, row, z);
      }
      return;
    }
    Columns tile(job.logits);
    for (float* z = tile.data(); begin < end; begin += kLanes) {
      const int64_t count = smaller<int64_t>(kLanes, end - begin);
      const Floats log_sums = gather<Type::f32>(reinterpret_cast<char*>(job.log_sums + begin), 4, count);
      tile.read(begin, count);
      exponentiate_all(z, classes, log_sums, z, right + wrong, -each);
      for (int64_t r = 0; r < count; ++r) z[job.labels[begin + r] * kLanes + r] += each - right;
      tile.write(job.gradient, begin, count);
    }
  });
}

}  // namespace
}  // namespace ff
