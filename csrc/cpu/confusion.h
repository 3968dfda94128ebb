// CONFUSE's loss and its gradient; fastforget/ops/confusion.py has the formulas.
#pragma once

#include "cpu/kernels.h"
#include "cpu/rows.h"
#include "cpu/softmax.h"

namespace ff {
namespace {

constexpr int64_t kNarrow = 128;

// Whether a lane holds a row and not a class. Float32 rows are otherwise read where they lie.
FF_INLINE bool is_narrow(const View& logits) {
  return logits.width <= (logits.type == Type::f32 ? 48 : kNarrow);
}

using Joined = float[kLanes * (kNarrow + 1)];  // up to kLanes narrow rows, end to end

FF_INLINE void store_first(float* to, int64_t count, Floats values) {
  if (count == kLanes) return store(to, values);
  scatter<Type::f32>(reinterpret_cast<char*>(to), 4, count, values);
}

// Sums over rows of logsumexp(z) - z[label], and of logsumexp(z) - mean(z).
struct Errors {
  double right, all;
};

inline Errors narrow_errors(const Confusion& job, int64_t begin, int64_t end) {
  const int64_t classes = job.logits.width;
  Joined block = {};
  Floats columns[kNarrow], right{}, all{};
  for (; begin < end; begin += kLanes) {
    const int64_t count = smaller<int64_t>(kLanes, end - begin);
    read_joined(job.logits, begin, count, block);
    turn(block, kLanes, classes, reinterpret_cast<float*>(columns), kLanes);
    Floats peak = splat(kLowest), total{}, own{};
    for (int64_t c = 0; c < classes; ++c) peak = larger(columns[c], peak), total += columns[c];
    for (int64_t r = 0; r < count; ++r) own[r] = block[r * classes + job.labels[begin + r]];
    const Floats spread =
        logarithm(exponentiate_all(reinterpret_cast<float*>(columns), classes, peak));
    const Ints live = lane_numbers() < static_cast<uint32_t>(count);
    right += live ? peak - own + spread : Floats{};
    all += live ? peak - total / static_cast<float>(classes) + spread : Floats{};
    store_first(job.log_sums + begin, count, peak + spread);
  }
  return {reduce(right, kAdd), reduce(all, kAdd)};
}

// A row where it lies if it can be; its last vector then overlaps the one before.
FF_INLINE const float* wide_row(const View& view, int64_t row, float* spare) {
  if (view.type == Type::f32 && view.step == 4)
    return reinterpret_cast<float*>(row_address(view, row));
  read_row(view, row, spare);
  return spare;
}

// kLanes rows at a time, so that their last vectors and their logarithms share the work.
inline Errors wide_errors(const Confusion& job, int64_t begin, int64_t end) {
  const int64_t classes = job.logits.width, whole = (classes - 1) / kLanes;
  const Ints fresh = lane_numbers() >= static_cast<uint32_t>(padded(classes) - classes);
  const Buffer<> spare(1, padded(classes));
  Floats right{}, all{};
  for (; begin < end; begin += kLanes) {
    const int64_t count = smaller<int64_t>(kLanes, end - begin);
    Floats lasts[kLanes] = {}, sums[kLanes];
    float peaks[kLanes] = {}, owns[kLanes] = {}, means[kLanes] = {}, totals[kLanes];
    for (int64_t r = 0; r < count; ++r) {
      const float* z = wide_row(job.logits, begin + r, spare);
      const Floats last = load(z + classes - kLanes);
      Floats peak[2] = {last, splat(kLowest)}, total[2] = {fresh ? last : Floats{}};
      in_blocks<2>(whole, [&](int64_t first, auto block) FF_INLINED {
        FF_UNROLL
        for (int i = 0; i < block.value; ++i) {
          const Floats x = load(z + (first + i) * kLanes);
          peak[i] = larger(x, peak[i]), total[i] += x;
        }
      });
      peaks[r] = reduce(larger(peak[0], peak[1]), kMax), owns[r] = z[job.labels[begin + r]];
      means[r] = reduce(total[0] + total[1], kAdd) / classes;
      sums[r] = exponentiate_all(z, whole, splat(peaks[r]));
      lasts[r] = fresh ? last - peaks[r] : splat(-kInfinity);
    }
    exponentiate_all(reinterpret_cast<float*>(lasts), count, Floats{},
                     reinterpret_cast<float*>(lasts));
    for (int64_t r = 0; r < kLanes; ++r)
      totals[r] = r < count ? reduce(sums[r] + lasts[r], kAdd) : 1;
    const Floats peak = load(peaks), spread = logarithm(load(totals));
    right += peak - load(owns) + spread, all += peak - load(means) + spread;
    store_first(job.log_sums + begin, count, peak + spread);
  }
  return {reduce(right, kAdd), reduce(all, kAdd)};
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

FF_INLINE int64_t rows_a_block(const View& logits) {
  return is_narrow(logits) ? 256 : logits.width <= 2048 ? 16 : 2;
}

void confusion_forward(const Confusion& job) {
  const int64_t rows = job.logits.rows, classes = job.logits.width, size = rows_a_block(job.logits);
  const Buffer<Errors> blocks(1, rows / size + 1);
  each_row_block(job.logits, size, [&](int64_t block, int64_t begin, int64_t end) {
    blocks[block] =
        is_narrow(job.logits) ? narrow_errors(job, begin, end) : wide_errors(job, begin, end);
  });
  double right = 0, all = 0;
  for (int64_t block = 0; block * size < rows; ++block)
    right += blocks[block].right / rows, all += blocks[block].all / rows;
  const double wrong = (classes * all - right) / (classes - 1),
               sign = (right > wrong) - (right < wrong);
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
    if (!is_narrow(job.logits)) {
      const Buffer<> spare(2, padded(classes));
      const bool direct = job.gradient.type == Type::f32 && job.gradient.step == 4;
      for (int64_t row = begin, tail = classes - kLanes; row < end; ++row) {
        const float* z = wide_row(job.logits, row, spare);
        float* out = direct ? reinterpret_cast<float*>(row_address(job.gradient, row))
                            : spare + padded(classes);
        const Floats offset = splat(job.log_sums[row]);
        exponentiate_all(z, (classes - 1) / kLanes, offset, out, right + wrong, -each);
        exponentiate_all(z + tail, 1, offset, out + tail, right + wrong, -each);
        out[job.labels[row]] += each - right;
        if (!direct) write_row(job.gradient, row, out);
      }
      return;
    }
    Joined z = {}, offsets = {};
    for (; begin < end; begin += kLanes) {
      const int64_t count = smaller<int64_t>(kLanes, end - begin);
      for (int64_t r = 0; r < count; ++r, keep_stores_in_order())
        for (int64_t c = 0; c < classes; c += kLanes)
          store(offsets + r * classes + c, splat(-job.log_sums[begin + r]));
      read_joined(job.logits, begin, count, z);
      add_rows(z, z, offsets, count * classes);
      exponentiate_all(z, padded(count * classes) / kLanes, Floats{}, z, right + wrong, -each);
      for (int64_t r = 0; r < count; ++r) z[r * classes + job.labels[begin + r]] += each - right;
      write_joined(job.gradient, begin, count, z);
    }
  });
}

}  // namespace
}  // namespace ff
