// What the two matrix products share: the size of their blocks, and a way to hide memory.
#pragma once

#include "cpu/pairs.h"

namespace ff {
namespace {

constexpr int64_t kInL1 = 4096;  // floats of one operand, which leave room for the other to pass

// Memory that is needed next. A product asks for a little of it at each step, so that waiting for
// it and arithmetic overlap.
class Lookahead {
 public:
  Lookahead() = default;
  Lookahead(const View& view, int64_t first, int64_t count) {
    count = smaller(count, view.rows - first);
    if (count > 0 && is_dense(view))
      next_ = row_address(view, first), bytes_ = count * view.width * view.step;
  }

  void spread_over(int64_t steps) {
    if (bytes_) step_ = smaller<int64_t>(64, bytes_ / steps + 1);
  }
  FF_INLINE void advance() { __builtin_prefetch(next_, 0, 2), next_ += step_; }

 private:
  const char* next_ = reinterpret_cast<const char*>(&kInL1);
  int64_t bytes_ = 0, step_ = 0;
};

}  // namespace
}  // namespace ff
