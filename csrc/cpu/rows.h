// Moves rows between tensors, of any dtype and strides, and float32 rows of whole vectors.
#pragma once

#include "cpu/elements.h"
#include "cpu/kernels.h"
#include "cpu/workspace.h"

namespace ff {
namespace {

FF_INLINE bool is_dense(const View& view) {
  return view.dims == 1 && view.leading[0].stride == view.width * view.step;
}

// How many of `count` rows may be moved as whole vectors, the last one reaching into the next rows.
FF_INLINE int64_t rows_with_room(const View& view, int64_t count) {
  if (!is_dense(view) || view.step != size_of(view.type)) return 0;
  for (int64_t room = 0; count && view.width + room < padded(view.width); room += view.width)
    --count;
  return count;
}

// Calls together(row, neighbours) on runs of rows that lie side by side, and alone(row) on the
// rest.
template <Type T, class Together, class Alone>
FF_INLINE void each_run(const View& view, int64_t row, int64_t end, Together together,
                        Alone alone) {
  const bool side_by_side = view.dims && view.leading[0].stride == size_of(T) && view.width > 1;
  while (row < end) {
    const int64_t run = side_by_side && view.dims > 1 ? view.leading[0].size : 0;
    const int64_t last = run ? smaller(end, row - row % run + run) : end;
    if (side_by_side && last - row >= kLanes)
      together(row, Neighbours<T>{row_address(view, row), last - row, view.width, view.step});
    else
      for (; row < last; ++row) alone(row);
    row = last;
  }
}

// Fills rows of padded(width) floats that lie `stride` apart, the last ones with 0.
FF_APART void read_rows(const View& view, int64_t first, int64_t count, float* to, int64_t stride) {
  with_type(view.type, [&](auto tag) FF_INLINED {
    constexpr Type T = decltype(tag)::value;
    const int64_t width = view.width, last = padded(width) - kLanes,
                  roomy = rows_with_room(view, count);
    const Ints live = lane_numbers() < static_cast<uint32_t>(width - last);
    const char* from = row_address(view, first);
    for (int64_t row = 0; row < roomy; ++row, from += width * size_of(T)) {
      float* own = to + row * stride;
      for (int64_t i = 0; i < last; i += kLanes) store(own + i, load_as<T>(from + i * size_of(T)));
      store(own + last, (Ints)load_as<T>(from + last * size_of(T)) & live);
    }
    const auto at = [=](int64_t row) { return to + (row - first) * stride; };
    each_run<T>(
        view, first + roomy, first + count,
        [&](int64_t row, auto run) { run.read(at(row), stride); },
        [&](int64_t row) { read_elements<T>(row_address(view, row), view.step, width, at(row)); });
  });
}

FF_APART void write_rows(const View& view, int64_t first, int64_t count, const float* from,
                         int64_t stride) {
  with_type(view.type, [&](auto tag) FF_INLINED {
    constexpr Type T = decltype(tag)::value;
    const int64_t width = view.width, roomy = rows_with_room(view, count);
    char* to = row_address(view, first);
    for (int64_t row = 0; row < roomy; ++row, to += width * size_of(T)) {
      for (int64_t i = 0; i < width; i += kLanes)
        store_as<T>(to + i * size_of(T), load(from + row * stride + i));
      keep_stores_in_order();
    }
    const auto at = [=](int64_t row) { return from + (row - first) * stride; };
    each_run<T>(
        view, first + roomy, first + count,
        [&](int64_t row, auto run) { run.write(at(row), stride); },
        [&](int64_t row) { write_elements<T>(row_address(view, row), view.step, width, at(row)); });
  });
}

// These two move one row, or as one a `count` of them that lie end to end.
inline void read_row(const View& view, int64_t row, float* to, int64_t count = 1) {
  with_type(view.type, [&](auto tag) {
    read_elements<tag.value>(row_address(view, row), view.step, count * view.width, to);
  });
}

inline void write_row(const View& view, int64_t row, const float* from, int64_t count = 1) {
  with_type(view.type, [&](auto tag) {
    write_elements<tag.value>(row_address(view, row), view.step, count * view.width, from);
  });
}

// Lays rows end to end, and may write up to a vector past the last.
inline void read_joined(const View& view, int64_t first, int64_t count, float* to) {
  if (is_dense(view)) return read_row(view, first, to, count);
  for (int64_t row = 0; row < count; ++row) read_row(view, first + row, to + row * view.width);
}

inline void write_joined(const View& view, int64_t first, int64_t count, const float* from) {
  if (is_dense(view)) return write_row(view, first, from, count);
  for (int64_t row = 0; row < count; ++row) write_row(view, first + row, from + row * view.width);
}

inline void add_rows(float* sum, const float* a, const float* b, int64_t width) {
  for (int64_t i = 0; i < width; i += kLanes) store(sum + i, load(a + i) + load(b + i));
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

}  // namespace
}  // namespace ff
