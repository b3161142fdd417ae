#pragma once

#include <stdint.h>
#include <string.h>

struct __nv_bfloat16 {
  __nv_bfloat16() = default;

  explicit __nv_bfloat16(float value) {
    uint32_t wide;
    memcpy(&wide, &value, sizeof wide);
    bits = value == value ? uint16_t((wide + 0x7FFF + (wide >> 16 & 1)) >> 16) : 0x7FFF;
  }

  explicit operator float() const {
    const uint32_t wide = uint32_t{bits} << 16;
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
  }

  uint16_t bits;
};
