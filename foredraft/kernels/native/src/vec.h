// The vector types, and the operations on them that are the same for every instruction set.
//
// Before this file, an instruction set defines these constants:
//
//   LANES, REGISTERS             the floats in a vector, and the vector registers
//   TILE_ROWS, WIDE_ROWS         the most rows in a tile of float weights, of one panel and of two
//   PACKED_ROWS, UNPACKED_ROWS   the same for integer weights, as they lie in memory and once they are unpacked
//   LOOKAHEAD, WIDE_LOOKAHEAD    the bytes between a weight's prefetch and its use, in a tile of one panel and of two
//   SIGNED_LEVELS, WIDE_SUMS     whether its dot products take levels of 8 bits as signed, and sum in 32 bits at once
//   FUSED_MULTIPLY_ADD, BF16_DOTS
#pragma once

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 32")

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));
using Words = uint32_t __attribute__((vector_size(4 * LANES)));
using Bytes = uint8_t __attribute__((vector_size(4 * LANES)));
using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));

constexpr int COLUMNS = 2 * LANES;  // of a panel
constexpr int VECTOR_BYTES = 4 * LANES;

// An instruction set defines these.
INLINE Floats multiply_add(Floats a, Floats b, Floats c);
INLINE Floats load_halves(const uint8_t* from);
INLINE void store_halves(uint16_t* to, Floats value);
INLINE Ints load_signed_bytes(const uint8_t* from);
// Each byte of `indexes`, from 0 to 15, picks a byte of a table that fills each 16 bytes of `table`.
INLINE Words look_up(Words table, Words indexes);
// Each lane gains the dot product of its eight levels of BITS bits with the `eight` inputs, none of which is -128.
// Levels are unsigned, but that those of 8 bits are signed if SIGNED_LEVELS.
template <int BITS> INLINE Ints dot_eight(Ints sum, Words first, Words second, const int8_t* eight);
// Adds each two neighbouring 16-bit sums in 32 bits. Only without WIDE_SUMS.
template <class Twos> INLINE Ints widen(Twos sums);
// Each lane gains the dot product of its two bf16 weights with its two bf16 inputs. Only if BF16_DOTS.
template <class Pairs> INLINE Floats dot_pairs(Floats sum, Pairs weights, Pairs inputs);

// Without wide sums, a whole block of four-bit levels is summed in 16 bits, and then widened once.
constexpr bool sums_in_16_bits(int level_bits) { return !WIDE_SUMS && level_bits <= 4; }
// The widest levels that `dot_eight` treats as it does these.
constexpr int dot_width(int level_bits) { return WIDE_SUMS || level_bits > 6 ? 8 : level_bits > 4 ? 6 : 4; }

// At most a block's calls of `dot_eight` come between these two, and their result is `start` plus the dot products.
template <int BITS> INLINE Ints begin_dots(Ints start) { return sums_in_16_bits(BITS) ? Ints{} : start; }
template <int BITS> INLINE Ints end_dots(Ints sum, [[maybe_unused]] Ints start) {
    if constexpr (sums_in_16_bits(BITS)) return widen(sum) + start;
    return sum;
}

// Forces a sum to be computed at this point. Integer additions may be reordered, and left to itself the
// compiler makes all of a block's products first, and keeps them on the stack.
INLINE void pin([[maybe_unused]] Ints& sum) {
#if defined(__x86_64__)
    asm volatile("" : "+v"(sum));
#elif defined(__aarch64__)
    asm volatile("" : "+w"(sum));
#endif
}

template <class T> INLINE T least(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T most(T a, T b) { return a < b ? b : a; }  // both return `a` if it is a NaN

template <class T, int N> constexpr int count_of(const T (&)[N]) { return N; }
template <class T> INLINE bool has(const Buffer<T>& items, int64_t index) { return 0 <= index && index < items.count; }

template <class T = Floats> INLINE T load(const void* from) {
    T value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
}

template <class T> INLINE void store(void* to, T value) { __builtin_memcpy(to, &value, sizeof value); }

INLINE void store_first(float* to, Floats value, int count) {
    if (count >= LANES) return store(to, value);
    for (int lane = 0; lane < count; lane++) to[lane] = value[lane];
}

INLINE Floats load_first(const float* from, int count) {
    if (count >= LANES) return load(from);
    Floats value = {};
    for (int lane = 0; lane < count; lane++) value[lane] = from[lane];
    return value;
}

// Stores the low bits of each lane as a T.
template <class T> INLINE void store_lanes(void* to, Words value) {
    typedef T Narrowed __attribute__((vector_size(sizeof(T) * LANES)));
    store(to, __builtin_convertvector(value, Narrowed));
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Words splat_four(const void* bytes) { return Words{} + load<uint32_t>(bytes); }
INLINE Floats to_floats(Ints value) { return __builtin_convertvector(value, Floats); }
INLINE Shorts low_halves(Words value) { return __builtin_convertvector(value, Shorts); }
INLINE Floats magnitude(Floats value) { return Floats(Words(value) & 0x7fffffff); }

// The bounds are hidden from GCC, which compares and blends with constants where one instruction would do.
INLINE Floats clamp(Floats value, float low, float high) {
    Floats bounds[2] = {splat(low), splat(high)};
#if defined(__x86_64__)
    asm("" : "+v"(bounds[0]), "+v"(bounds[1]));
#endif
    return least(most(value, bounds[0]), bounds[1]);
}
INLINE Floats within_halves(Floats value) { return clamp(value, -65504, 65504); }

// Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
constexpr float ROUNDER = 12582912.0f;
INLINE Floats nearest(Floats value) { return value + ROUNDER - ROUNDER; }
INLINE Words nearest_bits(Floats value) { return Words(value + ROUNDER) - Words(splat(ROUNDER)); }

template <int BYTES> struct Narrow { typedef float Vector __attribute__((vector_size(BYTES))); };

// Folds the lanes pairwise, in one fixed order.
template <class Vector, class Fold> INLINE float fold(Vector value, Fold both) {
    if constexpr (sizeof value == 4 * sizeof(float)) {
        return both(both(value[0], value[2]), both(value[1], value[3]));
    } else {
        typename Narrow<sizeof value / 2>::Vector halves[2];
        store(halves, value);
        return fold(both(halves[0], halves[1]), both);
    }
}
INLINE float sum_of(Floats value) { return fold(value, [](auto a, auto b) { return a + b; }); }
INLINE float most_of(Floats value) { return fold(value, [](auto a, auto b) { return most(a, b); }); }

// e^x to about an ulp. The floor keeps results, and their products, clear of slow denormals.
INLINE Floats exponential(Floats x) {
    x = clamp(x, -60, 80);
    const Floats twos = nearest(x * 1.44269504f);
    Floats rest = multiply_add(twos, splat(-0.693359375f), x);  // ln 2 in two parts
    rest = multiply_add(twos, splat(2.12194440e-4f), rest);
    constexpr float series[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1, 1};
    Floats sum = splat(1.f / 5040);
    UNROLL for (float term : series) sum = multiply_add(sum, rest, splat(term));
    return sum * Floats((nearest_bits(twos) + 127) << 23);
}

// Calls `body` with the constant equal to `count`, from 1 to MOST, so that its loops unroll.
template <int N> struct Count { static constexpr int value = N; };
template <int MOST, class Body> INLINE void with_count(int count, Body body) {
    if (count == MOST) return body(Count<MOST>{});
    if constexpr (MOST > 1) with_count<MOST - 1>(count, body);
}
