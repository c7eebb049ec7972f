// AVX-512 F, BW, DQ and VL.
constexpr bool WIDE_DOT = false;

#include "avx512.h"

namespace {

INLINE Ints dot(Ints sum, Words unsigned_bytes, Words signed_bytes) {
    return Ints(_mm512_add_epi16(__m512i(sum), _mm512_maddubs_epi16(__m512i(unsigned_bytes), __m512i(signed_bytes))));
}

INLINE Ints widen(Ints sum) { return Ints(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi16(1))); }

}  // namespace

const Isa ISA_AVX512 = isa_named("avx512");
