// The noise stream that fastforget/ops/noise.py defines.
#pragma once

#include "cpu/functions.h"
#include "philox.h"

namespace ff {
namespace {

// A vector of words, each in the low half of 64 bits. The high halves hold what a product left.
struct WideBits {
  Longs even, odd;
};

FF_INLINE WideBits operator^(WideBits a, WideBits b) { return {a.even ^ b.even, a.odd ^ b.odd}; }
FF_INLINE WideBits operator^(WideBits a, uint32_t b) { return {a.even ^ b, a.odd ^ b}; }

FF_INLINE void multiply_wide(WideBits x, uint32_t factor, WideBits& high, WideBits& low) {
  low = {multiply_low(x.even, factor), multiply_low(x.odd, factor)};
  high = {low.even >> 32, low.odd >> 32};
}

FF_INLINE void philox(Bits (&words)[4], uint64_t seed) {
  WideBits wide[4];
  FF_UNROLL
  for (int i = 0; i < 4; ++i) wide[i] = {(Longs)words[i], (Longs)words[i] >> 32};
  philox(wide, seed);
  FF_UNROLL
  for (int i = 0; i < 4; ++i) words[i] = (Bits)((wide[i].even & 0xFFFFFFFF) | wide[i].odd << 32);
}

FF_INLINE Floats uniform(Bits word) { return to_floats((Ints)(word >> 9)) * 0x1p-23f + 0x1p-24f; }

// Which draw of which row each lane makes.
struct Slots {
  FF_INLINE void set_row(int lane, int64_t row) { row_low[lane] = row, row_high[lane] = row >> 32; }

  Bits row_low{}, row_high{}, draw{};
};

FF_INLINE int64_t in_pairs(int64_t rank) { return rank + rank % 2; }

// Writes a vector for each of in_pairs(rank) directions, and two more. It does so `batches` times,
// for draws that are `step` further on each time. Each part of the work is a long chain, so it is
// done for every vector before the next.
FF_APART void draw_noise(uint64_t seed, const Slots& slots, int64_t rank, float deviation,
                         Floats* out, int batches = 1, uint32_t step = 0) {
  const int64_t count = batches * in_pairs(rank);
  Bits draw = slots.draw;
  for (Floats* own = out; own < out + count; own += in_pairs(rank), draw += step)
    for (int64_t j = 0; j < rank; j += 4) {
      Bits words[4] = {draw, Bits{} + static_cast<uint32_t>(j / 4), slots.row_low, slots.row_high};
      philox(words, seed);
      FF_UNROLL
      for (int i = 0; i < 4; ++i) own[j + i] = (Floats)words[i];
      keep_stores_in_order();
    }
  for (int64_t j = 0; j < count; j += 2)
    out[j] = square_root(-2 * logarithm_of_positive(uniform((Bits)out[j])));
  for (int64_t j = 0; j < count; j += 2) {
    const Bits turns = ((Bits)out[j + 1] & ~511u) | 256;  // 2^32 times its `uniform`
    from_polar(deviation * out[j], turns, out[j], out[j + 1]);
  }
}

}  // namespace
}  // namespace ff
