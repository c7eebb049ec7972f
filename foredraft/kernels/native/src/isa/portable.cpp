// Any CPU: the compiler maps 128-bit vectors to SSE2, NEON or scalars.
constexpr int LANES = 4, REGISTERS = 16, TILE_ROWS = 4, WIDE_ROWS = 2, PACKED_ROWS = 1, UNPACKED_ROWS = 2;
constexpr int LOOKAHEAD = 4096, WIDE_LOOKAHEAD = 4096;
constexpr bool SIGNED_LEVELS = false, WIDE_SUMS = true, FUSED_MULTIPLY_ADD = false;
constexpr bool BF16_DOTS = true;  // by imitation, as the reference for the CPUs that have them

#include "../kernels.h"

namespace {

INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

INLINE Floats load_halves(const uint8_t* from) {
    const auto at = [&](int lane) { return float_of_half(load<uint16_t>(from + 2 * lane)); };
    return Floats{at(0), at(1), at(2), at(3)};
}

INLINE void store_halves(uint16_t* to, Floats value) {
    for (int lane = 0; lane < LANES; lane++) to[lane] = half_of_float(value[lane]);
}

INLINE Ints load_signed_bytes(const uint8_t* from) { return Ints{int8_t(from[0]), int8_t(from[1]), int8_t(from[2]), int8_t(from[3])}; }

NOINLINE Words look_up_bytes(Bytes table, Bytes indexes) {
    Bytes found;
    for (int i = 0; i < VECTOR_BYTES; i++) found[i] = table[indexes[i]];
    return Words(found);
}
INLINE Words look_up(Words table, Words indexes) { return look_up_bytes(Bytes(table), Bytes(indexes)); }

template <class Pairs> INLINE Floats dot_pairs(Floats sum, Pairs weights, Pairs inputs) {
    return sum + Floats(weights << 16) * Floats(inputs << 16) + Floats(weights & 0xffff0000) * Floats(inputs & 0xffff0000);
}

// A product fits 16 bits, and every CPU with vectors can multiply those.
INLINE Ints dot_bytes(Ints sum, Words levels, const int8_t* four) {
    using Twos = int16_t __attribute__((vector_size(VECTOR_BYTES)));
    const Words inputs = splat_four(four);
    const Words even = Words(Twos(levels & 0x00ff00ff) * (Twos(inputs << 8) >> 8));
    const Words odd = Words(Twos(levels >> 8 & 0x00ff00ff) * (Twos(inputs) >> 8));
    return sum + (Ints(even << 16) >> 16) + (Ints(even) >> 16) + (Ints(odd << 16) >> 16) + (Ints(odd) >> 16);
}

#include "wide_sums.h"

}  // namespace

const Isa ISA_PORTABLE = isa_named("portable");
