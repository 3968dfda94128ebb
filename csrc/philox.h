// Philox4x32-10 (Salmon et al., 2011), on single words or on vectors of them.
#pragma once

#include <cstdint>

#include "shared.h"

namespace ff {
namespace {

FF_SHARED void multiply_wide(uint32_t x, uint32_t factor, uint32_t& high, uint32_t& low) {
  const uint64_t product = uint64_t{x} * factor;
  high = product >> 32, low = static_cast<uint32_t>(product);
}

// Replaces a counter by four random words.
template <class Word>
FF_SHARED void philox(Word (&counter)[4], uint64_t seed) {
  uint32_t key0 = static_cast<uint32_t>(seed), key1 = seed >> 32;
  for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9, key1 += 0xBB67AE85) {
    Word high0, low0, high2, low2;
    multiply_wide(counter[0], 0xD2511F53, high0, low0);
    multiply_wide(counter[2], 0xCD9E8D57, high2, low2);
    counter[0] = high2 ^ counter[1] ^ key0, counter[1] = low2;
    counter[2] = high0 ^ counter[3] ^ key1, counter[3] = low0;
  }
}

}  // namespace
}  // namespace ff
