// Products with weights that are integer levels. A group's dot product is an exact integer however it is reached, and
// every tile scales and adds those in the same order, so all the tiles here give the same bits.
//
// A tile reads its weights through a cursor, which is a Form (formats/integer.h) or an UnpackedCursor. It has:
//
//   GROUP, HAS_MINIMUM, DOT_BITS, HAS_OFFSET, offset()     see formats/levels.h and formats/scales.h
//   next(), prefetch()                                     move to the next block, and fetch some weights that come later
//   levels(step, vector), scale(group, vector), minimum(group, vector)
#pragma once

// Many rows go through a panel in bands, whose inputs stay in the L2 cache from one panel to the next. For each band the
// panel is unpacked a chunk at a time, which stays in the L1 cache from one tile to the next.
constexpr int BAND_ROWS = 80, BATCH_PANELS = 4, CHUNK_BLOCKS = 16;

// Adds a group's share to a sum. `product` is its dot product times the inputs' scale.
template <class Cursor> INLINE Floats add_group_product(Floats sum, Floats product, Floats scale, Floats minimum, const RoundedBlock& x, int group) {
    sum = multiply_add(product, scale, sum);
    return Cursor::HAS_MINIMUM ? multiply_add(splat(x.sums<Cursor::GROUP>(group).values), minimum, sum) : sum;
}

// Dot products are added to the bits of ROUNDER, so each can be read as the float ROUNDER + dot without a conversion.
// This gives where a sum starts, which also takes away what the offset of the weights' levels is going to add.
template <class Cursor> INLINE Ints start_of_dot(const Cursor& weights, const RoundedBlock& x, int group) {
    if (!Cursor::HAS_OFFSET) return Ints(splat(ROUNDER));
    return Ints(multiply_add(splat(x.sums<Cursor::GROUP>(group).levels), splat(-weights.offset()), splat(ROUNDER)));
}

// The dot product times the inputs' scale, rounded once.
INLINE Floats scaled_dot(Ints dot, const RoundedBlock& x) {
    if (!FUSED_MULTIPLY_ADD) return (Floats(dot) - ROUNDER) * x.scale;
    return multiply_add(Floats(dot), splat(x.scale), splat(x.minus_scaled_rounder));
}

template <int ROWS, class Cursor> INLINE void add_group(Floats* sums, const Cursor& weights, const RoundedBlock* x, int group) {
    constexpr int BITS = Cursor::DOT_BITS, GROUP_STEPS = Cursor::GROUP / 4;
    Ints dots[ROWS][2];
    UNROLL for (int row = 0; row < ROWS; row++) dots[row][0] = dots[row][1] = begin_dots<BITS>(start_of_dot(weights, x[row], group));
    UNROLL for (int pair = 0; pair < GROUP_STEPS / 2; pair++) {
        const int step = group * GROUP_STEPS + 2 * pair;
        const Words levels[2][2] = {{weights.levels(step, 0), weights.levels(step + 1, 0)}, {weights.levels(step, 1), weights.levels(step + 1, 1)}};
        UNROLL for (int row = 0; row < ROWS; row++)
            UNROLL for (int v = 0; v < 2; v++) {
                dots[row][v] = dot_eight<BITS>(dots[row][v], levels[v][0], levels[v][1], x[row].levels + 4 * step);
                pin(dots[row][v]);
            }
    }
    const Floats scales[2] = {weights.scale(group, 0), weights.scale(group, 1)};
    const Floats minimums[2] = {weights.minimum(group, 0), weights.minimum(group, 1)};
    UNROLL for (int row = 0; row < ROWS; row++) {
        Floats pair[2];
        UNROLL for (int v = 0; v < 2; v++) {
            const Ints dot = end_dots<BITS>(dots[row][v], start_of_dot(weights, x[row], group));
            pair[v] = add_group_product<Cursor>(sums[2 * row + v], scaled_dot(dot, x[row]), scales[v], minimums[v], x[row], group);
        }
        UNROLL for (int v = 0; v < 2; v++) sums[2 * row + v] = pair[v];
    }
}

// Adds `blocks` blocks to the totals [ROWS][2].
template <int ROWS, class Cursor> INLINE void add_blocks(Floats* totals, Cursor& weights, const RoundedBlock* x, int blocks) {
    // Where the registers can't hold everything, the sums stay in memory: they are used far less than the dots.
    constexpr bool IN_REGISTERS = 4 * ROWS + 12 <= REGISTERS;
    Floats copies[2 * ROWS];
    if constexpr (IN_REGISTERS) UNROLL for (int i = 0; i < 2 * ROWS; i++) copies[i] = totals[i];
    _Pragma("GCC unroll 1") for (int block = 0; block < blocks; block++, x += ROWS) {
        weights.next();
        weights.prefetch();
        UNROLL for (int group = 0; group < BLOCK / Cursor::GROUP; group++) {
            if constexpr (!IN_REGISTERS) asm volatile("" : "+r"(totals));  // or the compiler would try to hold them anyway
            add_group<ROWS>(IN_REGISTERS ? copies : totals, weights, x, group);
        }
    }
    if constexpr (IN_REGISTERS) UNROLL for (int i = 0; i < 2 * ROWS; i++) totals[i] = copies[i];
}

// A few rows are bound by memory, so their tile unpacks the weights in its registers, as they arrive.
template <class Packed, int ROWS> NOINLINE void multiply_few_rows(const Product& p, int first_row, int panel) {
    const int blocks = blocks_of(p.matrix.inputs);
    Packed weights(p.matrix, panel, 0);
    Floats sums[2 * ROWS];
    UNROLL for (Floats& sum : sums) sum = Floats{};
    add_blocks<ROWS>(sums, weights, static_cast<const RoundedBlock*>(p.input.rounded) + first_row * blocks, blocks);
    finish_panel(p, first_row, ROWS, panel, sums, 2);
}

// A block of a panel, ready for dot products.
struct UnpackedBlock {
    Words levels[BLOCK / 4][2];
    Floats scales[2][2], minimums[2][2];  // [group][vector]
};

struct Chunk {
    UnpackedBlock blocks[CHUNK_BLOCKS];
    int count;
    float offset;  // of the levels
};

// Fetches `lines` cache lines at each call.
struct LinePrefetcher {
    Prefetcher ahead;
    int lines;

    INLINE void fetch() {
        _Pragma("GCC unroll 1") for (int line = 0; line < lines; line++) ahead.fetch<64, 1>(0);
    }
};

template <int BITS, int SIZE, bool MINIMUM> struct UnpackedCursor {
    static constexpr int DOT_BITS = BITS, GROUP = SIZE;
    static constexpr bool HAS_MINIMUM = MINIMUM, HAS_OFFSET = !MINIMUM;

    const UnpackedBlock* end;  // of the present block
    float level_offset;
    LinePrefetcher coming;

    INLINE void next() { end++; }
    INLINE void prefetch() { coming.fetch(); }
    INLINE float offset() const { return level_offset; }
    INLINE Words levels(int step, int vector) const { return end[-1].levels[step][vector]; }
    INLINE Floats scale(int group, int vector) const { return end[-1].scales[group][vector]; }
    INLINE Floats minimum(int group, int vector) const { return HAS_MINIMUM ? end[-1].minimums[group][vector] : Floats{}; }
};

// Forms that look alike once they are unpacked share a cursor, and so their tiles.
template <class Packed> using CursorFor = UnpackedCursor<dot_width(Packed::DOT_BITS), Packed::GROUP, Packed::HAS_MINIMUM>;

template <class Packed> NOINLINE void unpack_blocks(const Matrix& m, int panel, Span blocks, UnpackedBlock* block) {
    Packed weights(m, panel, blocks.first);
    _Pragma("GCC unroll 1") for (int index = blocks.first; index < blocks.end; index++, block++) {
        weights.next();
        UNROLL for (int v = 0; v < 2; v++) {
            UNROLL for (int step = 0; step < BLOCK / 4; step++) block->levels[step][v] = weights.levels(step, v);
            UNROLL for (int group = 0; group < BLOCK / Packed::GROUP; group++) {
                block->scales[group][v] = weights.scale(group, v);
                if (Packed::HAS_MINIMUM) block->minimums[group][v] = weights.minimum(group, v);
            }
        }
    }
}

template <class Cursor, int ROWS>
NOINLINE void add_chunk_rows(Floats* sums, const Chunk& chunk, const RoundedBlock* x, LinePrefetcher coming) {
    Cursor weights = {chunk.blocks, chunk.offset, coming};
    add_blocks<ROWS>(sums, weights, x, chunk.count);
}

// Adds a chunk to the sums [rows][2] of one tile.
template <class Cursor> void add_chunk(Floats* sums, int rows, const Chunk& chunk, const RoundedBlock* x, LinePrefetcher coming) {
    with_count<UNPACKED_ROWS>(rows, [&](auto count) { add_chunk_rows<Cursor, count.value>(sums, chunk, x, coming); });
}

// What a product of many rows needs of a form.
struct ChunkKernels {
    int offset;
    void (*unpack)(const Matrix&, int panel, Span blocks, UnpackedBlock* out);
    void (*add)(Floats* sums, int rows, const Chunk&, const RoundedBlock* x, LinePrefetcher coming);
};

void multiply_band(const Product& p, const Tiles& tiles, Span band, int panel, ChunkKernels kernels) {
    const Matrix& m = p.matrix;
    const int blocks = blocks_of(m.inputs), first_row = tiles.first(band.first), rows = tiles.first(band.end) - first_row;
    // While the tiles work on one chunk, each prefetches its share of the next, which may be in the next panel.
    const int64_t block_bytes = m.panel_bytes / blocks, share = block_bytes / (band.end - band.first) + 1;
    const int lines = int(share + 63) / 64;
    Floats sums[2 * BAND_ROWS];
    for (int i = 0; i < 2 * rows; i++) sums[i] = Floats{};
    Chunk chunk;
    chunk.offset = float(kernels.offset);
    for (int first = 0; first < blocks; first += CHUNK_BLOCKS) {
        chunk.count = least(CHUNK_BLOCKS, blocks - first);
        kernels.unpack(m, panel, {first, first + chunk.count}, chunk.blocks);
        uintptr_t coming = reinterpret_cast<uintptr_t>(m.data) + panel * m.panel_bytes + (first + CHUNK_BLOCKS) * block_bytes;
        for (int tile = band.first; tile < band.end; tile++, coming += chunk.count * share) {
            const Span span = tiles[tile];
            const int count = span.end - span.first;
            const RoundedBlock* x = static_cast<const RoundedBlock*>(p.input.rounded) + int64_t(span.first) * blocks + first * count;
            kernels.add(sums + 2 * (span.first - first_row), count, chunk, x, {{coming, (share + lines - 1) / lines}, lines});
        }
    }
    finish_panel(p, first_row, rows, panel, sums, 2);
}

NOINLINE void multiply_many_rows(const Product& p, Span panels, ChunkKernels kernels) {
    const Tiles tiles(p.rows, UNPACKED_ROWS), bands(tiles.count, BAND_ROWS / UNPACKED_ROWS);
    for (int band = 0; band < bands.count; band++)
        for (int panel = panels.first; panel < panels.end; panel++) multiply_band(p, tiles, bands[band], panel, kernels);
}

// The most rows whose tiles each unpack the weights for themselves. Where unpacked weights allow no larger tile, storing
// a chunk costs as much as unpacking it four times, unless its levels must be joined from two planes of bits.
template <class Packed> constexpr int FEW_ROWS = PACKED_ROWS == UNPACKED_ROWS && Packed::Levels::PLANES == 1 ? 4 * PACKED_ROWS : PACKED_ROWS;

template <class Packed> void multiply_integer_panels(const Product& p, Span panels) {
    static_assert(PACKED_ROWS <= UNPACKED_ROWS, "a few rows must be rounded as one tile");
    if (p.rows > FEW_ROWS<Packed>) return multiply_many_rows(p, panels, {Packed::OFFSET, unpack_blocks<Packed>, add_chunk<CursorFor<Packed>>});
    const Tiles tiles(p.rows, UNPACKED_ROWS);
    for (int panel = panels.first; panel < panels.end; panel++)
        for (int tile = 0; tile < tiles.count; tile++) {
            const Span span = tiles[tile];
            with_count<PACKED_ROWS>(span.end - span.first, [&](auto rows) { multiply_few_rows<Packed, rows.value>(p, span.first, panel); });
        }
}

void multiply_integers(Team& team, const Product& p) {
    // Several panels at a time reuse a band's inputs, but a thread needs a few turns for the work to come out even.
    const int batch = least(most(p.matrix.panels / (4 * team.size), 1), BATCH_PANELS);
    share_product(team, p, p.rows > PACKED_ROWS ? batch : 1);
}
