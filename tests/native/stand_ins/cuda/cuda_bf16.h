#pragma once

#include <cstdint>
#include <cstring>

struct __nv_bfloat16 {
  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) {
    uint32_t word;
    memcpy(&word, &value, 4);
    bits = (word + 0x7FFF + (word >> 16 & 1)) >> 16;
  }
  explicit operator float() const {
    const uint32_t word = bits << 16;
    float value;
    memcpy(&value, &word, 4);
    return value;
  }
  uint16_t bits;
};
