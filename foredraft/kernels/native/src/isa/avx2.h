// What the two AVX2 units share. Six rows by two vectors is the largest tile that fits 16 registers.
#pragma once

#include <immintrin.h>

constexpr int LANES = 8, REGISTERS = 16, TILE_ROWS = 6, WIDE_ROWS = 2, PACKED_ROWS = 4, UNPACKED_ROWS = 4;
constexpr int LOOKAHEAD = 2048, WIDE_LOOKAHEAD = 1024;  // on a Zen 3, 4096 makes a pass of one row a tenth slower
constexpr bool FUSED_MULTIPLY_ADD = true, BF16_DOTS = false;

#include "../kernels.h"

namespace {

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load_halves(const uint8_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }
INLINE void store_halves(uint16_t* to, Floats value) { store(to, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Ints load_signed_bytes(const uint8_t* from) { return Ints(_mm256_cvtepi8_epi32(_mm_loadu_si64(from))); }
INLINE Words look_up(Words table, Words indexes) { return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indexes))); }

}  // namespace
