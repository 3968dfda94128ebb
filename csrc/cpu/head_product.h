// The head's own product, x @ weight.T + bias, into padded rows of logits that lie end to end.
#pragma once

#include "cpu/combine.h"
#include "cpu/dots.h"

namespace ff {
namespace {

constexpr int64_t kWorthACopy = 256;  // rows for which aligning the weights pays

// Whether threads should share out the weights, each being read once, and not the rows.
inline bool has_few_rows(int64_t rows, const View& weight) {
  const int64_t size = weight.rows * weight.width;
  // Narrow weights are worth turning, which only the way for many rows does.
  const bool large = size > (weight.width <= 64 ? kSmallHead : 1 << 17);
  return rows <= (large ? kFewRows : kMostRows);
}

// Rows at a time: more where each read of the weights is slow, or where the rows are small.
inline int64_t rows_under(const View& weight) {
  const int64_t size = weight.rows * weight.width;
  if (size > 1 << 17 || (weight.rows <= 64 && weight.width <= 128)) return kMostRows;
  return size > 1 << 12 ? 2 * kTile : kTile;
}

FF_INLINE void clear_padding(float* rows, int64_t count, int64_t width) {
  for (int64_t row = 1; row <= count; ++row) store(rows + row * width - kLanes, Floats{});
}

inline void add_bias(float* logits, int64_t rows, const Block& bias) {
  for (int64_t i = 0; bias && i < rows; ++i, logits += bias.width)
    add_rows(logits, logits, bias[0], bias.width);
}

// For few rows: one pass over the weights, in their own dtype, and without the bias.
inline void through_head(const float* const* x, int64_t rows, const View& weight, float* out) {
  const int64_t width = padded(weight.rows);
  // These classes stay in L2 while the rows pass them, or in L1 if there is little to reuse.
  const int64_t classes = rows > kTile ? 32 : 4 * larger<int64_t>(1, kInL1 / 4 / weight.width);
  clear_padding(out, rows, width);
  in_parallel(weight.rows, (rows + 4.0) * weight.width, [&](int64_t begin, int64_t end) {
    const Reader weights(weight, smaller(classes, end - begin));
    for (; begin < end; begin += classes) {
      const Block part = weights.read(weight, begin, smaller(classes, end - begin));
      each_tile(0, rows, [&](int64_t r, int64_t count) {
        dots(x + r, count, part, {out + r * width + begin, width},
             {weight, begin + classes, r ? 0 : classes});
      });
    }
  });
}

// For many rows: a head that stays in cache, and takes a tile at a time.
class CachedHead {
 public:
  CachedHead(const View& weight, int64_t rows)
      : width_(padded(weight.rows)),
        turned_(is_better_turned(weight)),
        weight_(turned_ ? transposed(weight) : weight, turned_ ? Ends::padded : Ends::ragged,
                rows > kWorthACopy) {}

  // Whether x is read so often that it should be aligned first.
  bool rereads() const { return !turned_ && weight_.rows > 16; }

  void operator()(const Block& x, const Block& bias, float* out, Lookahead ahead = {}) const {
    if (turned_)
      return combine(nullptr, x.rows, {x.data, x.stride, 1, bias.data}, weight_,
                     Addresses(out, x.rows, width_).rows, ahead);
    clear_padding(out, x.rows, width_);
    dots(Addresses<const float>(x).rows, x.rows, weight_, {out, width_}, ahead);
    add_bias(out, x.rows, bias);
  }

 private:
  const int64_t width_;
  const bool turned_;
  const Matrix weight_;
};

}  // namespace
}  // namespace ff
