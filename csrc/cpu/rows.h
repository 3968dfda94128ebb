// Moves rows between tensors and float32 rows of whole vectors. The arithmetic sees only those,
// so it has no dtypes, strides or tails.
#pragma once

#include "cpu/convert.h"
#include "cpu/kernels.h"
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

// Fills padded(width) floats, the last ones with 0.
inline void read_elements(const char* from, Type type, int64_t step, int64_t width, float* to) {
  with_type(type, [=](auto tag) {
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

inline void write_elements(char* to, Type type, int64_t step, int64_t width, const float* from) {
  with_type(type, [=](auto tag) {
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

FF_INLINE void read_row(const View& view, int64_t row, float* to) {
  read_elements(row_address(view, row), view.type, view.step, view.width, to);
}

FF_INLINE void write_row(const View& view, int64_t row, const float* from) {
  write_elements(row_address(view, row), view.type, view.step, view.width, from);
}

FF_INLINE bool is_dense(const View& view) {
  return view.dims == 1 && view.leading[0].stride == view.width * view.step;
}

// Lays rows end to end, and may write up to a vector past the last.
inline void read_joined(const View& view, int64_t first, int64_t count, float* to) {
  if (is_dense(view))
    return read_elements(row_address(view, first), view.type, view.step, count * view.width, to);
  for (int64_t row = 0; row < count; ++row) read_row(view, first + row, to + row * view.width);
}

inline void write_joined(const View& view, int64_t first, int64_t count, const float* from) {
  if (is_dense(view))
    return write_elements(row_address(view, first), view.type, view.step, count * view.width, from);
  for (int64_t row = 0; row < count; ++row) write_row(view, first + row, from + row * view.width);
}

constexpr int64_t kTurnSlack = 3;  // columns that `turn` may read and write past the last

// Turns joined rows into columns that lie `stride` apart. Both counts are rounded up to 4.
FF_INLINE void turn(const float* from, int64_t rows, int64_t width, float* to, int64_t stride) {
  for (int64_t column = 0; column < width; column += 4)
    for (int64_t row = 0; row < rows; row += 4) {
      Quad block[4];
      FF_UNROLL
      for (int i = 0; i < 4; ++i) block[i] = load<Quad>(from + (row + i) * width + column);
      transpose(block);
      FF_UNROLL
      for (int i = 0; i < 4; ++i) store(to + (column + i) * stride + row, block[i]);
    }
}

FF_INLINE float* clear(float* row, int64_t width) {
  return static_cast<float*>(memset(row, 0, width * sizeof(float)));
}

// Of a matrix with two rows or more.
inline View transposed(const View& view) {
  View other = view;
  other.rows = view.width, other.width = view.rows;
  other.step = view.leading[0].stride, other.leading[0] = {view.width, view.step};
  return other;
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

// `spare` has room for a row.
FF_INLINE void copy_rows(const View& from, const View& to, int64_t first, int64_t count,
                         float* spare) {
  const bool alike =
      from.type == to.type && from.step == size_of(from.type) && to.step == from.step;
  const int64_t run = alike && is_dense(from) && is_dense(to) ? count : 1;
  for (int64_t row = first; row < first + count; row += run) {
    char *source = row_address(from, row), *target = row_address(to, row);
    if (!alike)
      write_row(to, row, ready_row(from, row, spare));
    else if (source != target)
      memcpy(target, source, run * from.width * from.step);
  }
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
        copy_(borrowed_ ? 0 : rows + kTurnSlack, spaced(view.width)) {
    if (borrowed_) {
      data_ = reinterpret_cast<float*>(view.data);
      stride = view.dims ? view.leading[0].stride / 4 : 0;
      return;
    }
    data_ = copy_, stride = spaced(view.width);
    if (view.dims == 1 && view.leading[0].stride == size_of(view.type) && rows > 1)
      copy_columns(transposed(view));
    else
      for (int64_t row = 0; row < rows; ++row) read_row(view, row, copy_ + row * stride);
  }

  const float* operator[](int64_t row) const { return data_ + row * stride; }
  explicit operator bool() const { return data_; }
  View view() const { return view_of(const_cast<float*>(data_), rows, width, stride); }

  const int64_t rows, width;
  int64_t stride;

 private:
  void copy_columns(const View& source) {
    constexpr int64_t kSpan = 64;  // rows of the source, which stay in L1 while they are turned
    const Buffer<> joined(1, kSpan * rows + kLanes);
    for (int64_t first = 0; first < width; first += kSpan) {
      const int64_t count = smaller(kSpan, source.rows - first);
      read_joined(source, first, count, joined);
      clear(joined + count * rows, (padded(count) - count) * rows + kTurnSlack);
      turn(joined, padded(count), rows, copy_ + first, stride);
    }
  }

  const bool borrowed_;
  Buffer<> copy_;
  const float* data_;
};

constexpr int kTile = 12;  // rows at a time, unless large weights call for more

// Up to kFewRows consecutive rows of h, as they are and with the center subtracted.
class Tile {
 public:
  Tile(const View& h, const Matrix& center, int64_t capacity)
      : h_(h),
        center_(center),
        stride_(spaced(h.width)),
        capacity_(capacity),
        memory_(capacity_ * (center ? 2 : 1), stride_) {}

  void read(int64_t first, int count) {
    for (int i = 0; i < count; ++i) read_one(first, i);
  }

  FF_INLINE void read_one(int64_t first, int i) {
    const float* row = centered[i] = raw[i] = ready_row(h_, first + i, spare(i));
    if (!center_) return;
    float* to = spare(capacity_ + i);
    const float* center = center_[0];
    for (int64_t j = 0, width = center_.width; j < width; j += kLanes)
      store(to + j, load(row + j) - load(center + j));
    centered[i] = to;
  }

  // Room for row i; it holds raw[i] when that had to be copied.
  float* spare(int64_t i) const { return memory_ + i * stride_; }

  const float *raw[kFewRows], *centered[kFewRows];

 private:
  const View& h_;
  const Matrix& center_;
  const int64_t stride_, capacity_;
  Buffer<> memory_;
};

}  // namespace
}  // namespace ff
