// Matrix products: a tile of rows times a panel or two, with the sums in registers.
#pragma once

enum Finish { SET, ADD };  // a gated matrix sets silu(gate) * up

struct Product {
    const Matrix& matrix;
    const Input& input;
    int rows;
    float* out;
    int64_t out_stride;
    Finish finish;
};

// Rows in tiles of at most `most`, as even as can be. The larger tiles come first.
struct Tiles {
    const int count, size, larger;

    Tiles(int rows, int most) : count((rows + most - 1) / most), size(rows / count), larger(rows % count) {}
    Span operator[](int tile) const { return {first(tile), first(tile + 1)}; }
    Span around(int row) const { return (*this)[row < first(larger) ? row / (size + 1) : (row - larger) / size]; }
    int first(int tile) const { return tile * size + least(tile, larger); }
};

constexpr int64_t LOOKAHEAD = 4096;  // bytes between a weight's prefetch and its use

// Blocks that are summed on their own before they join the total. In one long sum, a single huge
// activation would cost every later term its low bits.
constexpr int STRETCH = 4;

// Prefetches a line for each line of weights used, `pace` bytes apart. They go to L2, which can
// have more reads in flight than L1. Addresses are integers, since they may run past the matrix.
struct Ahead {
    uintptr_t at;
    int64_t pace;

    template <int BYTES, int PANELS> INLINE void fetch(int64_t panel_bytes) {
        UNROLL for (int line = 0; line < (BYTES + 63) / 64; line++) {
            UNROLL for (int panel = 0; panel < PANELS; panel++)
                __builtin_prefetch(reinterpret_cast<const void*>(at + panel * panel_bytes), 0, 2);
            at += BYTES < 64 ? pace * BYTES / 64 : pace;
        }
    }
};

constexpr Words HIGH_HALVES = Words{} + 0xffff0000;

// One vector of a panel's weights for input `k` of a block.
template <Format F> INLINE Floats weights_at(const uint8_t* block, int k, int vector) {
    if constexpr (F == F32) return load(block + (k * 2 + vector) * 4 * LANES);
    if constexpr (F == F16) return load_halves(block + (k * 2 + vector) * 2 * LANES);
    const Words pair = load<Words>(block + (k / 2 * 2 + vector) * 4 * LANES);
    const Words* mask = &HIGH_HALVES;
    asm("" : "+r"(mask));  // hidden, so that it stays in memory: AVX2's largest tile needs every register
    return Floats(k % 2 ? pair & *mask : pair << 16);
}

template <Format F, int ROWS, int PANELS>
INLINE void add_float_block(Floats (&sums)[ROWS][2 * PANELS], const uint8_t* weights, int64_t panel_bytes,
                            const float* x, int64_t stride, Ahead& ahead) {
    constexpr int PAIR_BYTES = block_bytes(F, COLUMNS) / (BLOCK / 2);
    _Pragma("GCC unroll 1") for (int pair = 0; pair < BLOCK / 2; pair++, weights += PAIR_BYTES) {
        ahead.fetch<PAIR_BYTES, PANELS>(panel_bytes);
        UNROLL for (int k = 0; k < 2; k++, x++) {
            asm volatile("" : "+r"(x) : : "memory");  // or the compiler mixes the two inputs, and runs out of registers
            Floats w[2 * PANELS];
            UNROLL for (int v = 0; v < 2 * PANELS; v++) w[v] = weights_at<F>(weights + v / 2 * panel_bytes, k, v % 2);
            UNROLL for (int row = 0; row < ROWS; row++) {
                const Floats input = splat(x[row * stride]);
                UNROLL for (int v = 0; v < 2 * PANELS; v++) sums[row][v] = multiply_add(input, w[v], sums[row][v]);
            }
        }
    }
}

template <int ROWS, int PANELS>
INLINE void add_pair_block(Floats (&sums)[ROWS][2 * PANELS], const uint8_t* weights, int64_t panel_bytes, const uint16_t* x,
                           int64_t stride, Ahead& ahead) {
    _Pragma("GCC unroll 1") for (int pair = 0; pair < BLOCK / 2; pair++, weights += 4 * COLUMNS, x += 2) {
        ahead.fetch<4 * COLUMNS, PANELS>(panel_bytes);
        Words w[2 * PANELS];
        UNROLL for (int v = 0; v < 2 * PANELS; v++) w[v] = load<Words>(weights + v / 2 * panel_bytes + v % 2 * 4 * LANES);
        UNROLL for (int row = 0; row < ROWS; row++) {
            const Words inputs = splat_four(x + row * stride);
            UNROLL for (int v = 0; v < 2 * PANELS; v++) sums[row][v] = dot_pairs(sums[row][v], w[v], inputs);
        }
    }
}

// One vector of a panel's levels for the inputs from 4 * `step` of a block, a byte each.
template <Format F> INLINE Words levels_at(const uint8_t* block, int step, int vector) {
    const Words packed = load<Words>(block + 2 * COLUMNS + ((F == I8 ? step : step / 2) * 2 + vector) * 4 * LANES);
    if constexpr (F == I8) return SIGNED_LEVELS ? packed ^ 0x80808080 : packed;
    return (step % 2 ? packed >> 4 : packed) & 0x0f0f0f0f;
}

// What `levels_at` adds to each level.
constexpr int level_offset(Format format) { return format == I4 ? 8 : SIGNED_LEVELS ? 0 : 128; }

// A block's dot products are exact integers; only their scaled sum over the blocks rounds.
template <Format F, int ROWS>
INLINE void add_integer_block(Floats (&sums)[ROWS][2], const uint8_t* weights, const RoundedBlock* x, Ahead& ahead) {
    Ints dots[ROWS][2] = {};
    __builtin_prefetch(reinterpret_cast<const void*>(ahead.at), 0, 2);
    ahead.at += ahead.pace * COLUMNS / 32;  // the scales
    UNROLL for (int step = 0; step < BLOCK / 4; step++) {
        if (F == I8 || step % 2 == 0) ahead.fetch<4 * COLUMNS, 1>(0);
        const Words levels[2] = {levels_at<F>(weights, step, 0), levels_at<F>(weights, step, 1)};
        UNROLL for (int row = 0; row < ROWS; row++)
            UNROLL for (int v = 0; v < 2; v++) {
                const int8_t* four = x[row].levels + 4 * step;
                dots[row][v] = F == I8 ? dot_bytes(dots[row][v], levels[v], four) : dot_nibbles(dots[row][v], levels[v], four);
                pin(dots[row][v]);
            }
    }
    const Floats scales[2] = {load_halves(weights), load_halves(weights + 2 * LANES)};
    UNROLL for (int row = 0; row < ROWS; row++)
        UNROLL for (int v = 0; v < 2; v++) {
            Ints total = F == I8 ? dots[row][v] : widen(dots[row][v]);
            if constexpr (level_offset(F)) total -= x[row].excess;
            sums[row][v] = multiply_add(to_floats(total), scales[v] * x[row].scale, sums[row][v]);
        }
}

// Adds the bias to a panel's sums [rows][2], `stride` vectors apart, and writes them.
void finish_panel(const Product& p, int first_row, int rows, int panel, const Floats* sums, int stride) {
    const Matrix& m = p.matrix;
    for (int row = 0; row < rows; row++, sums += stride) {
        float* out = p.out + (first_row + row) * p.out_stride;
        Floats pair[2] = {sums[0], sums[1]};
        if (m.bias)
            for (int v = 0; v < 2; v++) pair[v] += load(m.bias + panel * COLUMNS + v * LANES);
        if (m.gated) {
            const Floats silu = pair[0] / (1.0f + exponential(-pair[0]));
            store_first(out + panel * LANES, silu * pair[1], m.outputs - panel * LANES);
            continue;
        }
        for (int v = 0, column = panel * COLUMNS; v < 2 && column < m.outputs; v++, column += LANES)
            store_first(out + column, p.finish == ADD ? pair[v] + load(out + column) : pair[v], m.outputs - column);
    }
}

template <Format F, int ROWS>
__attribute__((noinline)) void multiply_integer_tile(const Product& p, int first_row, int panel, Ahead ahead) {
    const int blocks = (p.matrix.inputs + BLOCK - 1) / BLOCK;
    const uint8_t* weights = p.matrix.data + panel * p.matrix.panel_bytes;
    const RoundedBlock* x = static_cast<const RoundedBlock*>(p.input.rounded) + int64_t(first_row) * blocks;
    Floats sums[ROWS][2], totals[ROWS][2];
    UNROLL for (auto& row : sums) UNROLL for (Floats& sum : row) sum = Floats{};
    for (int block = 0; block < blocks; block++, weights += block_bytes(F, COLUMNS), x += ROWS)
        add_integer_block<F, ROWS>(sums, weights, x, ahead);
    // A copy: if the address of `sums` were handed on, they could not stay in registers.
    UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int v = 0; v < 2; v++) totals[row][v] = sums[row][v];
    finish_panel(p, first_row, ROWS, panel, &totals[0][0], 2);
}

template <Format F, int ROWS, int PANELS>
__attribute__((noinline)) void multiply_float_tile(const Product& p, int first_row, int panel, Ahead ahead) {
    const int64_t panel_bytes = p.matrix.panel_bytes, stride = p.input.stride;
    const uint8_t* weights = p.matrix.data + panel * panel_bytes;
    const int blocks = (p.matrix.inputs + BLOCK - 1) / BLOCK;
    const int turn = blocks - int(LOOKAHEAD / block_bytes(F, COLUMNS));
    Floats totals[ROWS][2 * PANELS];
    for (int block = 0; block < blocks;) {
        Floats sums[ROWS][2 * PANELS];
        UNROLL for (auto& row : sums) UNROLL for (Floats& sum : row) sum = Floats{};
        for (const int end = least(block + STRETCH, blocks); block < end; block++, weights += block_bytes(F, COLUMNS)) {
            if (PANELS > 1 && block == turn) ahead.at += (PANELS - 1) * panel_bytes;  // on to the next tile's panels
            const int64_t at = first_row * stride + block * BLOCK;
            if constexpr (F == BF16_DOT)
                add_pair_block<ROWS, PANELS>(sums, weights, panel_bytes, static_cast<const uint16_t*>(p.input.rounded) + at, stride, ahead);
            else
                add_float_block<F, ROWS, PANELS>(sums, weights, panel_bytes, p.input.values + at, stride, ahead);
        }
        if (block > STRETCH) UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int v = 0; v < 2 * PANELS; v++) sums[row][v] += totals[row][v];
        UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int v = 0; v < 2 * PANELS; v++) totals[row][v] = sums[row][v];
        asm volatile("" : : "r"(totals) : "memory");  // the registers are for `sums`
    }
    for (int next = 0; next < PANELS; next++)
        finish_panel(p, first_row, ROWS, panel + next, &totals[0][0] + 2 * next, 2 * PANELS);
}

template <Format F> void multiply_as(Team& team, const Product& p) {
    constexpr bool INTEGER = F == I8 || F == I4;
    constexpr int MOST_ROWS = INTEGER ? INTEGER_ROWS : TILE_ROWS;
    const Matrix& m = p.matrix;
    const Tiles tiles(p.rows, MOST_ROWS);
    // A lone tile fetches weights shortly before it uses them. Several use a panel from the cache,
    // and each fetches its share of the next one.
    const int64_t lead = tiles.count == 1 ? LOOKAHEAD : m.panel_bytes;
    const int64_t share = m.panel_bytes / tiles.count, pace = (63 + tiles.count) / tiles.count;
    // A row or two make too few chains of additions to fill the pipeline; a second panel doubles them.
    const bool wide = !INTEGER && p.rows <= WIDE_ROWS;
    team.divide(m.panels, wide ? 2 : 1, [&](int panel, int panels) {
        const uintptr_t coming = reinterpret_cast<uintptr_t>(m.data) + panel * m.panel_bytes + lead;
        if constexpr (!INTEGER)
            if (panels == 2)
                return with_count<WIDE_ROWS>(p.rows, [&](auto rows) { multiply_float_tile<F, rows.value, 2>(p, 0, panel, {coming, pace}); });
        for (int tile = 0; tile < tiles.count; tile++)
            with_count<MOST_ROWS>(tiles[tile].end - tiles[tile].first, [&](auto rows) {
                if constexpr (INTEGER)
                    multiply_integer_tile<F, rows.value>(p, tiles[tile].first, panel, {coming + tile * share, pace});
                else
                    multiply_float_tile<F, rows.value, 1>(p, tiles[tile].first, panel, {coming + tile * share, pace});
            });
    });
}

void multiply(Team& team, const Product& p) {
    switch (p.matrix.format) {
        case F32: return multiply_as<F32>(team, p);
        case F16: return multiply_as<F16>(team, p);
        case BF16: return multiply_as<BF16>(team, p);
        case I8: return multiply_as<I8>(team, p);
        case I4: return multiply_as<I4>(team, p);
        case BF16_DOT: return multiply_as<BF16_DOTS ? BF16_DOT : BF16>(team, p);
    }
}

// `weights_at` for a float format that is known only at run time.
INLINE Floats float_weights_at(Format format, const uint8_t* block, int k, int vector) {
    if (format == F32) return weights_at<F32>(block, k, vector);
    return format == F16 ? weights_at<F16>(block, k, vector) : weights_at<BF16>(block, k, vector);
}

void unpack(const Matrix& m, int output, float* weights) {
    const int panel = output / COLUMNS, column = output % COLUMNS;
    for (int i = 0; i < m.inputs; i++) {
        const uint8_t* block = m.data + panel * m.panel_bytes + i / BLOCK * block_bytes(m.format, COLUMNS);
        if (m.format != I8 && m.format != I4) {
            weights[i] = float_weights_at(m.format, block, i % BLOCK, column / LANES)[column % LANES];
            continue;
        }
        const int k = i % BLOCK, step = k / (m.format == I8 ? 4 : 8);
        const int byte = block[2 * COLUMNS + 4 * (step * COLUMNS + column) + k % 4];
        const int level = m.format == I8 ? byte - 128 : (k % 8 < 4 ? byte & 15 : byte >> 4) - 8;
        weights[i] = float(level) * load_halves(block + column / LANES * 2 * LANES)[column % LANES];
    }
}
