// A tensor as the kernels see it: rows of `width` elements, under any leading shape and strides.
#pragma once

#include <cstdint>

namespace ff {

enum class Type : int32_t { f32, bf16, f16, f64, i64, u8 };

constexpr int kMaxDims = 16;  // counted after merging

struct View {
  char* data = nullptr;  // null for an absent or empty operand
  Type type = Type::f32;
  int64_t rows = 0, width = 0;
  int64_t step = 0;  // bytes between neighbours in a row
  int dims = 0;      // leading dimensions, innermost first, merged where the strides allow
  struct {
    int64_t size, stride;  // stride in bytes
  } leading[kMaxDims];
};

static constexpr int64_t size_of(Type type) {
  switch (type) {
    case Type::u8:
      return 1;
    case Type::bf16:
    case Type::f16:
      return 2;
    case Type::f32:
      return 4;
    default:
      return 8;
  }
}

static inline char* row_address(const View& view, int64_t row) {
  if (view.dims == 1) return view.data + row * view.leading[0].stride;
  char* address = view.data;
  for (int dim = 0; dim + 1 < view.dims; ++dim) {
    address += row % view.leading[dim].size * view.leading[dim].stride;
    row /= view.leading[dim].size;
  }
  return view.dims ? address + row * view.leading[view.dims - 1].stride : address;
}

// Of a matrix.
static inline View rows_of(const View& view, int64_t first, int64_t count) {
  View part = view;
  part.data = row_address(view, first), part.rows = count;
  return part;
}

static inline View view_of(void* data, int64_t rows, int64_t width, int64_t stride,
                           Type type = Type::f32) {
  const int64_t size = size_of(type);
  return {static_cast<char*>(data), type, rows, width, size, 1, {{rows, size * stride}}};
}

}  // namespace ff
