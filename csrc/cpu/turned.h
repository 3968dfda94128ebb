// x @ m.T by way of `combine`, with m turned. For narrow rows that is faster than `dots`.
#pragma once

#include "cpu/combine.h"
#include "cpu/dots.h"

namespace ff {
namespace {

// In `dots` each sum ends in a fold of its lanes, which takes as long as 32 more columns. Here the
// lanes past m's last row are wasted, and one vector of sums alone mostly waits.
inline bool is_better_turned(const View& m, bool paired) {
  if (m.width > (paired ? 128 : kManyRegisters ? 384 : 256)) return false;
  if (m.rows <= (kManyRegisters ? 1 : 2 * kLanes)) return false;
  const int64_t steps = m.width >> paired, lanes = larger<int64_t>(padded(m.rows), 3 * kLanes / 2);
  return steps * lanes < m.rows * (padded(steps) + 32);
}

// Its results are padded rows. If it is `paired`, it also takes rows in bfloat16.
class Turned {
 public:
  // `m` may be absent.
  Turned(const View& m, bool paired)
      : floats_(m.data ? transposed(m) : m, Ends::padded, true),
        memory_(paired * blocks_of(2, floats_.rows), spaced(floats_.width)) {
    if constexpr (kHasPairs)
      if (memory_) pairs_ = join_pairs(Rounded(floats_), memory_);
  }

  explicit operator bool() const { return floats_.data; }
  bool is_paired() const { return pairs_.data; }

  void operator()(const Block& x, Totals out, Lookahead ahead) const {
    combine(nullptr, x.rows, {x.data, x.stride, 1}, floats_,
            Addresses(out.data, x.rows, out.stride).rows, ahead);
  }

  // The rows are copied, so that an odd one's last pair ends in 0.
  void operator()(const Addresses<const Bf16>& x, Totals out, Lookahead ahead) const {
    const int64_t width = floats_.rows, stride = spaced(width, 2 * kLanes);
    const Buffer<Bf16> copy(x.count, stride);
    for (int64_t i = 0; i < x.count; ++i) {
      Bf16* to = copy + i * stride;
      const Bf16* from = x.rows[i];
      each_overlapping(width, [=](int64_t j) { store(to + j, load<Shorts>(from + j)); });
      to[width] = {};
    }
    combine(nullptr, x.count, paired_weights({copy, x.count, width, stride}), pairs_,
            Addresses(out.data, x.count, out.stride).rows, ahead);
  }

 private:
  const Matrix floats_;
  const Buffer<Pair> memory_;
  Rows<Pair> pairs_{};
};

}  // namespace
}  // namespace ff
