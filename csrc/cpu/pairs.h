// Products of bfloat16 values two at a time, which some processors make at twice float32's rate.
// Each product is exact and the sums are float32, but a subnormal number counts as 0.
#pragma once

#include <type_traits>

#include "cpu/matrix.h"

namespace ff {
namespace {

#ifdef FF_PAIRS
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
#endif

template <class A, class B>
constexpr bool kPaired = kHasPairs && std::is_same_v<A, Bf16> && std::is_same_v<B, Bf16>;

// If Paired, each lane of a and b holds two values, and both products go to that lane of the sum.
template <bool Paired>
FF_INLINE void multiply_add(Floats& sum, Floats a, Floats b) {
  if constexpr (!Paired) {
    sum += a * b;
  } else {
#ifdef __AVX512F__
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));  // older compilers lack the intrinsic
#else
    sum += (Floats)((Bits)a & 0xFFFF0000) * (Floats)((Bits)b & 0xFFFF0000);
    sum += (Floats)((Bits)a << 16) * (Floats)((Bits)b << 16);
#endif
  }
}

// Whether the rows can be multiplied in pairs where they lie.
FF_INLINE bool lies_in_pairs(const View& view) {
  return kHasPairs && view.type == Type::bf16 && view.width >= 2 * kLanes &&
         is_usable(view, Ends::ragged);
}

// A copy of float32 rows in bfloat16, or nothing if they are absent. As in any absent rows
// the stride is then 0, so that their parts are absent too.
struct Rounded : private Buffer<Bf16>, Rows<Bf16> {
  explicit Rounded(const Block& block)
      : Buffer(block.rows, spaced(block.width, 2 * kLanes)),
        Rows{Buffer::operator Bf16*(), block.rows, block.width,
             block ? spaced(block.width, 2 * kLanes) : 0} {
    if (rows) write_rows(view(), 0, rows, block.data, block.stride);
  }
};

// Two values of a column, from rows that follow each other.
struct Pair {
  uint32_t bits;
};

FF_INLINE Floats load_floats(const Pair* from) { return load(from); }

// Joins each two rows in `to`. An odd one out is joined with 0.
inline Rows<Pair> join_pairs(const Rows<Bf16>& m, Pair* to) {
  const Rows<Pair> joined{to, blocks_of(2, m.rows), m.width, spaced(m.width)};
  for (int64_t row = 0; row < m.rows; row += 2, to += joined.stride) {
    const Bf16 *low = m[row], *high = m[smaller(row + 1, m.rows - 1)];
    const uint32_t kept = row + 1 < m.rows ? ~0u : 0;
    each_overlapping(m.width, [=](int64_t i) {
      store(to + i, widen(load<Shorts>(low + i)) | ((Bits)load_floats(high + i) & kept));
    });
  }
  return joined;
}

}  // namespace
}  // namespace ff
