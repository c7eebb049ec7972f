// What the AVX-512 units share. Twelve rows by two vectors fit its 32 registers.
#pragma once

#include <immintrin.h>

constexpr int LANES = 16, REGISTERS = 32, TILE_ROWS = 12, WIDE_ROWS = 3, PACKED_ROWS = 4, UNPACKED_ROWS = 8;
constexpr int LOOKAHEAD = 4096, WIDE_LOOKAHEAD = 4096;
constexpr bool FUSED_MULTIPLY_ADD = true;

#include "../kernels.h"

namespace {

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats load_halves(const uint8_t* from) { return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(from)); }
INLINE void store_halves(uint16_t* to, Floats value) { store(to, _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT)); }
INLINE Ints load_signed_bytes(const uint8_t* from) { return Ints(_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from))); }
INLINE Words look_up(Words table, Words indexes) { return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indexes))); }

}  // namespace
