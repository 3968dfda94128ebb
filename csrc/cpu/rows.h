// Moves rows between tensors and float32 rows of whole vectors. The arithmetic sees only those,
// so it has no dtypes, strides or tails.
#pragma once

#include "cpu/convert.h"
#include "cpu/workspace.h"

namespace ff {
namespace {

// Loads `count` <= kLanes elements that lie `step` bytes apart; the other lanes are 0.
template <Type T>
FF_INLINE Floats gather(const char* from, int64_t step, int64_t count) {
  char packed[kLanes * size_of(T)] = {};
  for (int64_t i = 0; i < count; ++i) memcpy(packed + i * size_of(T), from + i * step, size_of(T));
  return load_as<T>(packed);
}

template <Type T>
FF_INLINE void scatter(char* to, int64_t step, int64_t count, Floats value) {
  char packed[kLanes * size_of(T)];
  store_as<T>(packed, value);
  for (int64_t i = 0; i < count; ++i) memcpy(to + i * step, packed + i * size_of(T), size_of(T));
}

// Fills padded(view.width) floats, the last ones with 0.
inline void read_row(const View& view, int64_t row, float* to) {
  const char* from = row_address(view, row);
  const int64_t width = view.width, step = view.step;
  with_type(view.type, [=](auto tag) {
    constexpr Type T = decltype(tag)::value;
    int64_t i = 0;
    if (step == size_of(T))
      for (; i + kLanes <= width; i += kLanes) store(to + i, load_as<T>(from + i * size_of(T)));
    for (; i + kLanes <= width; i += kLanes)
      store(to + i, gather<T>(from + i * step, step, kLanes));
    if (i == width) return;
    if (step != size_of(T) || i == 0)
      return store(to + i, gather<T>(from + i * step, step, width - i));
    store(to + i, Floats{});  // then a last vector that overlaps the one before
    store(to + width - kLanes, load_as<T>(from + (width - kLanes) * size_of(T)));
  });
}

inline void write_row(const View& view, int64_t row, const float* from) {
  char* to = row_address(view, row);
  const int64_t width = view.width, step = view.step;
  with_type(view.type, [=](auto tag) {
    constexpr Type T = decltype(tag)::value;
    int64_t i = 0;
    if (step == size_of(T))
      for (; i + kLanes <= width; i += kLanes) store_as<T>(to + i * size_of(T), load(from + i));
    for (; i + kLanes <= width; i += kLanes)
      scatter<T>(to + i * step, step, kLanes, load(from + i));
    if (i == width) return;
    if (step != size_of(T) || i == 0)
      return scatter<T>(to + i * step, step, width - i, load(from + i));
    store_as<T>(to + (width - kLanes) * size_of(T), load(from + width - kLanes));
  });
}

inline View view_of(float* data, int64_t rows, int64_t width, int64_t stride) {
  return {reinterpret_cast<char*>(data), Type::f32, rows, width, 4, 1, {{rows, 4 * stride}}};
}

// True when the rows can be used where they lie.
FF_INLINE bool is_ready(const View& view) {
  return view.type == Type::f32 && view.step == 4 && view.width % kLanes == 0;
}

FF_INLINE const float* ready_row(const View& view, int64_t row, float* spare) {
  if (is_ready(view)) return reinterpret_cast<float*>(row_address(view, row));
  read_row(view, row, spare);
  return spare;
}

// Rows a power of two apart would all fall in the same cache sets.
FF_INLINE int64_t spaced(int64_t width) { return padded(width) + 16; }

// A small operand as float32 rows: borrowed when it is ready, copied otherwise.
class Matrix {
 public:
  // `reused` says that a copy with well-spaced, aligned rows would pay for itself.
  explicit Matrix(const View& view, bool reused = false)
      : rows(view.rows),
        width(padded(view.width)),
        borrowed_(!view.data || (is_ready(view) && view.dims <= 1 && !reused)),
        copy_(borrowed_ ? 0 : rows, spaced(view.width)) {
    if (borrowed_) {
      data_ = reinterpret_cast<float*>(view.data);
      stride = view.dims ? view.leading[0].stride / 4 : 0;
      return;
    }
    data_ = copy_, stride = spaced(view.width);
    const bool transposed = view.type == Type::f32 && view.dims == 1 && view.leading[0].stride == 4;
    for (int64_t row = transposed ? copy_transposed(view) : 0; row < rows; ++row)
      read_row(view, row, copy_ + row * stride);
  }

  const float* operator[](int64_t row) const { return data_ + row * stride; }
  explicit operator bool() const { return data_; }

  const int64_t rows, width;
  int64_t stride;

 private:
  // Copies whole groups of four rows, 4 x 4 at a time, and returns how many rows that was.
  int64_t copy_transposed(const View& view) {
    const int64_t whole = rows / 4 * 4, columns = view.width, step = view.step, gap = stride;
    const char* from = view.data;
    float* to = copy_;
    constexpr int64_t kSpan = 64;  // columns whose source stays in L1 while every row visits it
    for (int64_t first = 0; first < width; first += kSpan)
      for (int64_t row = 0; row < whole; row += 4)
        for (int64_t column = first, last = smaller(first + kSpan, width); column < last;
             column += 4) {
          Quad block[4];
          FF_UNROLL
          for (int i = 0; i < 4; ++i)
            block[i] =
                column + i < columns ? load<Quad>(from + (column + i) * step + row * 4) : Quad{};
          transpose(block);
          FF_UNROLL
          for (int i = 0; i < 4; ++i) store(to + (row + i) * gap + column, block[i]);
        }
    return whole;
  }

  const bool borrowed_;
  Buffer<> copy_;
  const float* data_;
};

// Up to kTile consecutive rows of h, as they are and with the center subtracted.
constexpr int kTile = 12;

class Tile {
 public:
  Tile(const View& h, const Matrix& center, int64_t most_rows)
      : h_(h),
        center_(center),
        stride_(spaced(h.width)),
        capacity_(smaller<int64_t>(kTile, most_rows)),
        memory_(capacity_ * (center ? 2 : 1), stride_) {}

  void read(int64_t first, int count) {
    for (int i = 0; i < count; ++i) {
      const float* row = centered[i] = raw[i] = ready_row(h_, first + i, spare(i));
      if (!center_) continue;
      float* to = spare(capacity_ + i);
      const float* center = center_[0];
      for (int64_t j = 0, width = center_.width; j < width; j += kLanes)
        store(to + j, load(row + j) - load(center + j));
      centered[i] = to;
    }
  }

  // Room for row i; it holds raw[i] when that had to be copied.
  float* spare(int64_t i) const { return memory_ + i * stride_; }

  const float *raw[kTile], *centered[kTile];

 private:
  const View& h_;
  const Matrix& center_;
  const int64_t stride_, capacity_;
  Buffer<> memory_;
};

}  // namespace
}  // namespace ff
