// The operands of a product, as float32 rows: borrowed where they can be, copied otherwise.
#pragma once

#include "cpu/rows.h"

namespace ff {
namespace {

struct Block {
  const float* operator[](int64_t row) const { return data + row * stride; }
  explicit operator bool() const { return data; }
  Block part(int64_t first, int64_t count) const { return {(*this)[first], count, width, stride}; }
  View view() const { return view_of(const_cast<float*>(data), rows, width, stride); }

  const float* data;
  int64_t rows, width, stride;
};

// Rows of logits are padded to whole vectors. Rows of features, only up to one vector.
enum class Ends { padded, ragged };

FF_INLINE int64_t width_of(const View& view, Ends ends) {
  return ends == Ends::padded ? padded(view.width) : larger<int64_t>(view.width, kLanes);
}

// True when vectors can be loaded from the rows where they lie.
FF_INLINE bool is_usable(const View& view, Ends ends) {
  return view.type != Type::f64 && view.dims <= 1 && view.step == size_of(view.type) &&
         view.width == width_of(view, ends);
}

FF_INLINE int64_t row_stride(const View& view) { return view.dims ? view.leading[0].stride : 0; }

FF_INLINE bool is_ready(const View& view, Ends ends) {
  return view.type == Type::f32 && is_usable(view, ends);
}

// Rows a power of two apart would all fall in the same cache sets.
FF_INLINE int64_t spaced(int64_t width) { return padded(width) + 16; }

class Matrix : public Block {
 public:
  // `reused` says that a copy with well-spaced, aligned rows would pay for itself.
  Matrix(const View& view, Ends ends, bool reused = false)
      : Block{reinterpret_cast<float*>(view.data), view.rows, width_of(view, ends),
              row_stride(view) / 4},
        copy_(!view.data || (is_ready(view, ends) && !reused) ? 0 : rows + kTurnSlack,
              spaced(view.width)) {
    if (!copy_) return;
    data = copy_, stride = spaced(view.width);
    if (view.dims == 1 && view.leading[0].stride == size_of(view.type) && rows > 1)
      copy_columns(transposed(view));
    else
      read_rows(view, 0, rows, copy_, stride);
  }

 private:
  void copy_columns(const View& source) {
    constexpr int64_t kSpan = 64;  // rows of the source, which stay in L1 while they are turned
    const bool joined_already = source.type == Type::f32 && is_dense(source);
    const Buffer<> joined(1, kSpan * rows + kLanes);
    for (int64_t first = 0; first < source.rows; first += kSpan) {
      const int64_t count = smaller(kSpan, source.rows - first);
      const float* from = reinterpret_cast<float*>(row_address(source, first));
      if (!joined_already || first + kSpan + kTurnSlack > source.rows) {
        read_joined(source, first, count, joined);
        clear(joined + count * rows, (padded(count) - count) * rows + kTurnSlack);
        from = joined;
      }
      turn(from, padded(count), rows, copy_ + first, stride);
    }
  }

  const Buffer<> copy_;
};

constexpr int kTile = 12;      // rows at a time, unless large weights or narrow rows call for more
constexpr int kMostRows = 48;  // in a tile

// The size of the fewest tiles that share `rows` evenly, in whole blocks of the products.
FF_INLINE int64_t even_tile(int64_t rows) {
  const int64_t tiles = (rows + kMostRows - 1) / kMostRows;
  return (rows + 3 * tiles - 1) / (3 * tiles) * 3;
}

// The addresses of up to kMostRows rows, as the products take them.
template <class E>
struct Addresses {
  Addresses() = default;
  Addresses(E* first, int64_t count, int64_t stride) : count(count) {
    for (int64_t i = 0; i < count; ++i) rows[i] = first + i * stride;
  }
  explicit Addresses(const Block& block) : Addresses(block.data, block.rows, block.stride) {}
  FF_INLINE void add(E* row) { rows[count++] = row; }

  E* rows[kMostRows];
  int64_t count = 0;
};

// Reads a few rows of a view at a time, as float32.
class Reader {
 public:
  Reader(const View& view, int64_t capacity, bool reused = false)
      : view_(view),
        borrows_(is_ready(view, reused ? Ends::padded : Ends::ragged)),
        stride_(spaced(view.width)),
        memory_(borrows_ ? 0 : capacity, stride_) {}

  Block read(int64_t first, int64_t count) const {
    const int64_t width = width_of(view_, Ends::ragged);
    if (borrows_)
      return {reinterpret_cast<float*>(row_address(view_, first)), count, width,
              row_stride(view_) / 4};
    read_rows(view_, first, count, memory_, stride_);
    return {memory_, count, width, stride_};
  }

 private:
  const View& view_;
  const bool borrows_;
  const int64_t stride_;
  const Buffer<> memory_;
};

}  // namespace
}  // namespace ff
