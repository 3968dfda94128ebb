// Moves the elements of one row, or of rows that are neighbours in memory, to and from float32.
#pragma once

#include "cpu/convert.h"
#include "cpu/turn.h"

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

// At least kLanes rows that lie side by side, as the pixels of a channels-first map do.
template <Type T>
struct Neighbours {
  void read(float* to, int64_t stride) const {
    each_block(padded(width), [=, *this](int64_t row, int64_t column) {
      Floats block[4] = {};
      FF_UNROLL
      for (int i = 0; i < 4; ++i)
        if (column + i < width) block[i] = load_as<T>(address(row, column + i));
      turn_back(block, [=](int i) { return to + (row + i) * stride + column; });
    });
  }

  void write(const float* from, int64_t stride) const {
    each_block(width, [=, *this](int64_t row, int64_t column) {
      Floats block[4];
      turn_four([=](int i) { return from + (row + i) * stride + column; }, block);
      FF_UNROLL
      for (int i = 0; i < 4; ++i)
        if (column + i < width) store_as<T>(address(row, column + i), block[i]);
    });
  }

  // Calls body(row, column) on blocks of kLanes rows and four columns. The last rows overlap.
  template <class Body>
  FF_INLINE void each_block(int64_t columns, Body body) const {
    for (int64_t column = 0; column < columns; column += 4)
      for (int64_t row = 0; row < rows; row += kLanes) body(smaller(row, rows - kLanes), column);
  }

  // Also asks for the rows that come next: each column is a stream, and hardware follows few.
  FF_INLINE char* address(int64_t row, int64_t column) const {
    char* element = data + row * size_of(T) + column * step;
    __builtin_prefetch(element + rows * size_of(T), 0, 2);
    return element;
  }

  char* const data;
  const int64_t rows, width, step;
};

}  // namespace
}  // namespace ff
