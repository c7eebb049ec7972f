// Any CPU: the compiler maps 128-bit vectors to SSE2, NEON or scalars.
constexpr int LANES = 4, TILE_ROWS = 4, WIDE_ROWS = 2, INTEGER_ROWS = 2;
constexpr bool WIDE_DOT = true;

#include "kernels.h"

namespace {

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Floats load_halves(const uint8_t* from) {
    const auto at = [&](int lane) { return float_of_half(load<uint16_t>(from + 2 * lane)); };
    return Floats{at(0), at(1), at(2), at(3)};
}

INLINE Ints dot(Ints sum, Words unsigned_bytes, Words signed_bytes) {
    UNROLL for (int shift = 0; shift < 32; shift += 8)
        sum += Ints(unsigned_bytes >> shift & 0xff) * (Ints(signed_bytes << (24 - shift)) >> 24);
    return sum;
}

INLINE Ints widen(Ints sum) { return sum; }

}  // namespace

const Isa ISA_PORTABLE = isa_named("portable");
