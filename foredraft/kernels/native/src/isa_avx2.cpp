// AVX2 with FMA and F16C. Five rows by two vectors is the largest tile that fits its 16 registers.
#include <immintrin.h>

constexpr int LANES = 8, TILE_ROWS = 5, WIDE_ROWS = 2, INTEGER_ROWS = 3;
constexpr bool WIDE_DOT = false;

#include "kernels.h"

namespace {

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats load_halves(const uint8_t* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

INLINE Ints dot(Ints sum, Words unsigned_bytes, Words signed_bytes) {
    return Ints(_mm256_add_epi16(__m256i(sum), _mm256_maddubs_epi16(__m256i(unsigned_bytes), __m256i(signed_bytes))));
}

INLINE Ints widen(Ints sum) { return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1))); }

}  // namespace

const Isa ISA_AVX2 = isa_named("avx2");
