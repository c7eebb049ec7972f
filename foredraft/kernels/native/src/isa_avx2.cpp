// AVX2 with FMA and F16C. Five rows by two vectors is the largest tile that fits its 16 registers.
#include <immintrin.h>

constexpr int LANES = 8, TILE_ROWS = 5, WIDE_ROWS = 2, INTEGER_ROWS = 5;
constexpr bool SIGNED_LEVELS = true;

#include "kernels.h"

namespace {

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load_halves(const uint8_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

INLINE Ints widen(Ints sum) { return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }

INLINE Ints dot_nibbles(Ints sum, Words levels, const int8_t* four) {
    return Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(levels), __m256i(splat_four(four)))));
}

// With the levels' signs moved to the inputs, a pair of products fits 16 bits.
INLINE Ints dot_bytes(Ints sum, Words levels, const int8_t* four) {
    const __m256i inputs = _mm256_sign_epi8(__m256i(splat_four(four)), __m256i(levels));
    return sum + widen(Ints(_mm256_maddubs_epi16(_mm256_abs_epi8(__m256i(levels)), inputs)));
}

}  // namespace

const Isa ISA_AVX2 = isa_named("avx2");
