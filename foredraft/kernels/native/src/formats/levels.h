// How the 32 integer levels of a block lie in a panel. They are [words][COLUMNS] 32-bit words.
//
// A step is four inputs in a row. Its levels are the four bytes of a lane, which is what a dot product instruction takes.
// A struct of levels has:
//
//   BITS, PLANES                        the bits that a level takes in a panel, and the planes that they are split over
//   DOT_BITS, OFFSET                    `at` gives each level plus OFFSET, as a number of at most DOT_BITS bits
//   at(words, step, vector)             the levels of one step, for one vector of columns
//   store(words, vector, steps)         packs a block from its eight steps, whose bytes are numbers of BITS bits
#pragma once

constexpr int STEPS = BLOCK / 4;

constexpr uint32_t in_each_byte(int value) { return 0x01010101u * uint8_t(value); }

// In each byte, the `count` bits that start at bit `first`, moved to start at bit `to`.
INLINE Words bits_of_bytes(Words bytes, int first, int count, int to = 0) {
    return (first > to ? bytes >> (first - to) : bytes << (to - first)) & in_each_byte(((1 << count) - 1) << to);
}

// WIDTH bits of each level of a block, from bit LOWEST up. They fill WIDTH words, with the first steps in the low bits of each byte.
template <int WIDTH, int LOWEST> struct BitPlane {
    static INLINE Words at(const uint8_t* words, int step, int vector) {
        return bits_of_bytes(load<Words>(words + (step * WIDTH / 8 * 2 + vector) * VECTOR_BYTES), step * WIDTH % 8, WIDTH, LOWEST);
    }

    static INLINE void store(uint8_t* words, int vector, const Words* steps) {
        UNROLL for (int word = 0; word < WIDTH; word++) {
            Words packed = {};
            UNROLL for (int bit = 0; bit < 8; bit += WIDTH) packed |= bits_of_bytes(steps[(8 * word + bit) / WIDTH], LOWEST, WIDTH, bit);
            ::store(words + (word * 2 + vector) * VECTOR_BYTES, packed);
        }
    }
};

// Evenly spaced levels, stored with ZERO added. A width that is no power of two takes two planes.
template <int WIDTH, int ZERO> struct EvenLevels {
    static constexpr int BITS = WIDTH, DOT_BITS = WIDTH;
    static constexpr bool MADE_SIGNED = WIDTH == 8 && SIGNED_LEVELS;
    static constexpr int STORED_OFFSET = ZERO, OFFSET = MADE_SIGNED ? 0 : ZERO;

    static constexpr int LOW = WIDTH == 8 ? 8 : WIDTH >= 4 ? 4 : 2, HIGH = WIDTH - LOW, PLANES = HIGH ? 2 : 1;
    static constexpr int LOW_BYTES = LOW * 2 * VECTOR_BYTES;

    explicit EvenLevels(const Format&) {}

    INLINE Words at(const uint8_t* words, int step, int vector) const {
        Words levels = BitPlane<LOW, 0>::at(words, step, vector);
        if constexpr (HIGH > 0) levels |= BitPlane<HIGH, LOW>::at(words + LOW_BYTES, step, vector);
        return MADE_SIGNED ? levels ^ in_each_byte(128) : levels;
    }

    static INLINE void store(uint8_t* words, int vector, const Words* steps) {
        BitPlane<LOW, 0>::store(words, vector, steps);
        if constexpr (HIGH > 0) BitPlane<HIGH, LOW>::store(words + LOW_BYTES, vector, steps);
    }
};

// Four-bit indexes into the format's table of levels, which are signed numbers of WIDTH bits.
template <int WIDTH> struct TableLevels {
    static constexpr int BITS = 4, PLANES = 1, DOT_BITS = WIDTH;
    static constexpr int OFFSET = WIDTH == 8 && SIGNED_LEVELS ? 0 : 1 << (WIDTH - 1);

    explicit TableLevels(const Format& format) {
        uint8_t copies[VECTOR_BYTES];
        UNROLL for (int at = 0; at < VECTOR_BYTES; at += 16) __builtin_memcpy(copies + at, format.table, 16);
        table = Words(load<Bytes>(copies) + uint8_t(OFFSET));
    }

    INLINE Words at(const uint8_t* words, int step, int vector) const { return look_up(table, BitPlane<4, 0>::at(words, step, vector)); }
    static INLINE void store(uint8_t* words, int vector, const Words* steps) { BitPlane<4, 0>::store(words, vector, steps); }

  private:
    Words table;
};
