// 16-bit floats in plain C++, for packing and for CPUs with no instruction for them.
#pragma once

#include <cstdint>

static inline float float_of_bits(uint32_t bits) {
    float value;
    __builtin_memcpy(&value, &bits, 4);
    return value;
}

static inline uint32_t bits_of_float(float value) {
    uint32_t bits;
    __builtin_memcpy(&bits, &value, 4);
    return bits;
}

static inline float float_of_half(uint16_t half) {
    const uint32_t sign = uint32_t(half & 0x8000) << 16, rest = half & 0x7fff;
    if (rest >= 0x7c00) return float_of_bits(sign | 0x7f800000 | rest << 13);
    const float size = rest < 0x400 ? float(rest) * 0x1p-24f : float_of_bits((rest << 13) + (112u << 23));
    return float_of_bits(sign | bits_of_float(size));
}

// The nearest half, or the even one of two; sizes beyond its range become the largest one.
static inline uint16_t half_of_float(float value) {
    const uint32_t sign = bits_of_float(value) >> 16 & 0x8000, rest = bits_of_float(value) & 0x7fffffff;
    if (rest > 0x7f800000) return 0x7e00;
    if (rest >= 0x477fe000) return uint16_t(sign | 0x7bff);
    if (rest < 113u << 23) return uint16_t(sign | (bits_of_float(float_of_bits(rest) + 0.5f) - bits_of_float(0.5f)));
    return uint16_t(sign | (rest - (112u << 23) + 0xfff + (rest >> 13 & 1)) >> 13);
}
