// The noise stream that fastforget/ops/noise.py defines.
#pragma once

#include "cpu/functions.h"
#include "philox.h"

namespace ff {
namespace {

FF_INLINE Floats uniform(Bits word) { return (to_floats((Ints)(word >> 9)) + 0.5f) * 0x1p-23f; }

// Each lane is one (row, draw). Writes a vector for each direction, in whole pairs.
inline void draw_noise(uint64_t seed, Bits row_low, Bits row_high, Bits draw, int64_t rank,
                       float deviation, Floats* out) {
  for (int64_t group = 0; 4 * group < rank; ++group, out += 4) {
    Bits words[4] = {draw, Bits{} + static_cast<uint32_t>(group), row_low, row_high};
    philox(words, seed);
    FF_UNROLL
    for (int pair = 0; pair < 4; pair += 2) {
      if (4 * group + pair >= rank) return;
      const Floats radius = deviation * square_root(-2 * logarithm(uniform(words[pair])));
      Floats cosine, sine;
      unit_circle(uniform(words[pair + 1]), cosine, sine);
      out[pair] = radius * cosine, out[pair + 1] = radius * sine;
    }
  }
}

}  // namespace
}  // namespace ff
