// The operands of a product, as float32 rows: borrowed where they can be, copied otherwise.
#pragma once

#include "cpu/rows.h"

namespace ff {
namespace {

template <class E>
struct Rows {
  const E* operator[](int64_t row) const { return data + row * stride; }
  explicit operator bool() const { return data; }
  Rows part(int64_t first, int64_t count) const { return {(*this)[first], count, width, stride}; }
  View view() const { return view_of(const_cast<E*>(data), rows, width, stride, kTypeOf<E>); }

  const E* data;
  int64_t rows, width, stride;
};
using Block = Rows<float>;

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

// Of a view that `is_usable`.
template <class E>
FF_INLINE Rows<E> as_stored(const View& view, int64_t first, int64_t count) {
  return {reinterpret_cast<E*>(row_address(view, first)), count, view.width,
          row_stride(view) / int64_t{sizeof(E)}};
}

// Rows a power of two apart would all fall in the same cache sets.
FF_INLINE int64_t spaced(int64_t width, int64_t line = 16) {
  return (blocks_of(line, width) + 1) * line;
}

// Reads up to `capacity` rows at a time, of a view that outlives it.
class Reader {
 public:
  // `reused` says that a copy with well-spaced, aligned rows would pay for itself.
  Reader(const View& view, int64_t capacity, Ends ends = Ends::ragged, bool reused = false)
      : view_(view),
        width_(width_of(view, ends)),
        stride_(spaced(view.width)),
        copy_(!view.data || !capacity || (is_ready(view, ends) && !reused) ? 0
                                                                           : capacity + kTurnSlack,
              stride_) {}

  Block read(int64_t first, int64_t count) const {
    if (!view_.data) return {nullptr, count, width_, 0};
    if (!copy_) return as_stored<float>(view_, first, count);
    const bool by_columns = view_.dims == 1 && row_stride(view_) == size_of(view_.type);
    if (by_columns && count == view_.rows && count > 1)
      copy_columns(transposed(view_));
    else
      read_rows(view_, first, count, copy_, stride_);
    return {copy_, count, width_, stride_};
  }

 private:
  void copy_columns(const View& source) const {
    constexpr int64_t kSpan = 64;  // rows of the source, which stay in L1 while they are turned
    const int64_t rows = source.width;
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
      turn(from, padded(count), rows, copy_ + first, stride_);
    }
  }

  const View& view_;
  const int64_t width_, stride_;
  const Buffer<> copy_;
};

// All the rows at once, after which the view may go.
struct Matrix : private Reader, Block {
  Matrix(const View& view, Ends ends, bool reused = false)
      : Reader(view, view.rows, ends, reused), Block(read(0, view.rows)) {}
};

constexpr int kTile = 12;      // rows at a time, unless large weights or narrow rows call for more
constexpr int kMostRows = 48;  // in a tile

// Calls body(first, count) on the fewest tiles that share [begin, end) evenly, in whole blocks of
// the products.
template <class Body>
FF_INLINE void each_tile(int64_t begin, int64_t end, Body body) {
  const int64_t rows = end - begin, tiles = larger<int64_t>(1, blocks_of(kMostRows, rows));
  const int64_t unit = kManyRegisters ? kTile : 3, size = blocks_of(unit * tiles, rows) * unit;
  for (; begin < end; begin += size) body(begin, smaller(size, end - begin));
}

// The addresses of up to kMostRows rows, as the products take them.
template <class E>
struct Addresses {
  Addresses() = default;
  Addresses(E* first, int64_t count, int64_t stride) : count(count) {
    for (int64_t i = 0; i < count; ++i) rows[i] = first + i * stride;
  }

  E* rows[kMostRows];
  int64_t count = 0;
};

template <class E>
FF_INLINE Addresses<const E> addresses(const Rows<E>& tile) {
  return {tile.data, tile.rows, tile.stride};
}

}  // namespace
}  // namespace ff
