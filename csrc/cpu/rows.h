// Moves rows between tensors, of any dtype and strides, and float32 rows of whole vectors.
#pragma once

#include "cpu/convert.h"
#include "cpu/kernels.h"
#include "cpu/turn.h"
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

template <Type T>
FF_INLINE void read_elements(const char* from, int64_t step, int64_t width, float* to) {
  int64_t i = 0;
  if (step == size_of(T))
    for (; i + kLanes <= width; i += kLanes) store(to + i, load_as<T>(from + i * size_of(T)));
  for (; i + kLanes <= width; i += kLanes) store(to + i, gather<T>(from + i * step, step, kLanes));
  if (i == width) return;
  if (step != size_of(T) || i == 0)
    return store(to + i, gather<T>(from + i * step, step, width - i));
  store(to + i, Floats{});  // then a last vector that overlaps the one before
  store(to + width - kLanes, load_as<T>(from + (width - kLanes) * size_of(T)));
}

template <Type T>
FF_INLINE void write_elements(char* to, int64_t step, int64_t width, const float* from) {
  int64_t i = 0;
  if (step == size_of(T))
    for (; i + kLanes <= width; i += kLanes) store_as<T>(to + i * size_of(T), load(from + i));
  for (; i + kLanes <= width; i += kLanes) scatter<T>(to + i * step, step, kLanes, load(from + i));
  if (i == width) return;
  if (step != size_of(T) || i == 0)
    return scatter<T>(to + i * step, step, width - i, load(from + i));
  store_as<T>(to + (width - kLanes) * size_of(T), load(from + width - kLanes));
}

// Where rows are neighbours in memory, as a channels-first map's pixels are, a vector holds kLanes
// of them. Calls turned(row, count) on runs of those, and alone(row) on the rest.
template <class Turned, class Alone>
FF_INLINE void each_run(const View& view, int64_t row, int64_t end, Turned turned, Alone alone) {
  const bool neighbours =
      view.dims && view.leading[0].stride == size_of(view.type) && view.width > 1;
  while (row < end) {
    const int64_t size = view.leading[0].size;
    const int64_t last = neighbours && view.dims > 1 ? smaller(end, row - row % size + size) : end;
    if (neighbours && last - row >= kLanes) turned(row, last - row), row = last;
    for (; row < last; ++row) alone(row);
  }
}

// Each column is a stream of its own, and hardware follows only a few.
template <class Byte>
FF_INLINE Byte* with_next_run(Byte* address, int64_t run) {
  __builtin_prefetch(address + run, 0, 2);
  return address;
}

// Calls body(row, column) on blocks of kLanes rows and four columns. The last rows overlap.
template <class Body>
FF_INLINE void each_block(int64_t rows, int64_t width, Body body) {
  for (int64_t column = 0; column < width; column += 4)
    for (int64_t row = 0; row < rows; row += kLanes) body(smaller(row, rows - kLanes), column);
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
    const auto turned = [&](int64_t start, int64_t rows) {
      const char* run = row_address(view, start);
      each_block(rows, padded(width), [=, step = view.step](int64_t row, int64_t column) {
        Floats block[4] = {};
        FF_UNROLL
        for (int i = 0; i < 4; ++i)
          if (column + i < width)
            block[i] = load_as<T>(
                with_next_run(run + row * size_of(T) + (column + i) * step, rows * size_of(T)));
        turn_back(block, [=](int i) { return to + (start - first + row + i) * stride + column; });
      });
    };
    each_run(view, first + roomy, first + count, turned, [&](int64_t row) {
      read_elements<T>(row_address(view, row), view.step, width, to + (row - first) * stride);
    });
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
    const auto turned = [&](int64_t start, int64_t rows) {
      char* run = row_address(view, start);
      each_block(rows, width, [=, step = view.step](int64_t row, int64_t column) {
        Floats block[4];
        turn_four([=](int i) { return from + (start - first + row + i) * stride + column; }, block);
        FF_UNROLL
        for (int i = 0; i < 4; ++i)
          if (column + i < width)
            store_as<T>(
                with_next_run(run + row * size_of(T) + (column + i) * step, rows * size_of(T)),
                block[i]);
      });
    };
    each_run(view, first + roomy, first + count, turned, [&](int64_t row) {
      write_elements<T>(row_address(view, row), view.step, width, from + (row - first) * stride);
    });
  });
}

FF_INLINE void read_row(const View& view, int64_t row, float* to) {
  read_rows(view, row, 1, to, 0);
}

FF_INLINE void write_row(const View& view, int64_t row, const float* from) {
  write_rows(view, row, 1, from, 0);
}

// Lays rows end to end, and may write up to a vector past the last.
inline void read_joined(const View& view, int64_t first, int64_t count, float* to) {
  if (is_dense(view))
    return with_type(view.type, [&](auto tag) {
      read_elements<tag.value>(row_address(view, first), view.step, count * view.width, to);
    });
  for (int64_t row = 0; row < count; ++row) read_row(view, first + row, to + row * view.width);
}

inline void write_joined(const View& view, int64_t first, int64_t count, const float* from) {
  if (is_dense(view))
    return with_type(view.type, [&](auto tag) {
      write_elements<tag.value>(row_address(view, first), view.step, count * view.width, from);
    });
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
