// Scratch memory and loops over blocks and over threads.
#pragma once

#include "cpu/runtime.h"
#include "cpu/simd.h"

namespace ff {
namespace {

// Scratch memory for the life of a scope, or of an object in one.
template <class T = float>
class Buffer {
 public:
  Buffer(int64_t rows, int64_t width)
      : data_(rows && width
                  ? static_cast<T*>(allocate(rows, smaller(width, int64_t{1} << 56) * sizeof(T)))
                  : nullptr) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() {
    if (data_) release(data_);
  }
  operator T*() const { return data_; }

 private:
  T* const data_;
};

template <int N>
struct Count {
  static constexpr int value = N;
};

// Calls body(start, Count<n>) on blocks of n <= Most items that cover [start, count).
template <int Most, class Body>
FF_INLINE void in_blocks(int64_t count, Body body, int64_t start = 0) {
  for (; start + Most <= count; start += Most) body(start, Count<Most>{});
  if constexpr (Most > 1) in_blocks<Most - 1>(count, body, start);
}

// Calls body(start) on vectors that cover a width of one or more, the last overlapping.
template <class Body>
FF_INLINE void each_overlapping(int64_t width, Body body) {
  for (int64_t i = 0; i < width - kLanes; i += kLanes) body(i);
  body(width - kLanes);
}

// Calls body(start, items, Count<n>) on runs of whole blocks of n <= Most items, largest first.
// Blocks of 5 are not worth their code.
template <int Most, class Body>
FF_INLINE void in_runs(int64_t count, Body body, int64_t start = 0) {
  const int64_t items = (count - start) / Most * Most;
  if (items) body(start, items, Count<Most>{});
  if constexpr (Most > 1) in_runs<smaller(Most - 1, 4)>(count, body, start + items);
}

constexpr double kWorthAThread = 4e5;  // waking one pays only for some microseconds of work

// Calls body(begin, end) on ranges that cover [0, count). `cost` is the multiply-adds of one item,
// or their equal in time.
template <class Body>
void in_parallel(int64_t count, double cost, Body body) {
  const auto task = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<Body*>(context))(begin, end);
  };
  run_in_parallel(count, 1 + static_cast<int64_t>(kWorthAThread / (1 + cost)), task, &body);
}

// The same with body(operands, begin, end), where the operands are made from the job and hold about
// `size` floats. Threads make their own if those are few, since reading what another core has just
// written takes several times as long.
template <class Operands, class Job, class Body>
void in_parallel_with(const Job& job, double size, int64_t count, double cost, Body body) {
  if (size <= 1 << 19)
    return in_parallel(count, cost,
                       [&](int64_t begin, int64_t end) { body(Operands(job), begin, end); });
  const Operands shared(job);
  in_parallel(count, cost, [&](int64_t begin, int64_t end) { body(shared, begin, end); });
}

}  // namespace
}  // namespace ff
