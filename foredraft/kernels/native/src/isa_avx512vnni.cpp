// AVX-512 with integer dot products. Its results are those of plain AVX-512, bit for bit.
constexpr bool WIDE_DOT = true;

#include "avx512.h"

namespace {

INLINE Ints dot(Ints sum, Words unsigned_bytes, Words signed_bytes) {
    return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(unsigned_bytes), __m512i(signed_bytes)));
}

INLINE Ints widen(Ints sum) { return sum; }

}  // namespace

const Isa ISA_AVX512VNNI = isa_named("avx512vnni");
