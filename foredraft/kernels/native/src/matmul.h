// Matrix products: a tile of rows times a panel or two, with the sums in registers. F is a format of float
// weights; integer_tiles.h has the tiles for the others.
#pragma once

// Blocks that are summed on their own before they join the total. In one long sum, a single huge
// activation would cost every later term its low bits.
constexpr int STRETCH = 4;

// Prefetches a line for each line of weights used, `pace` bytes apart. They go to L2, which can
// have more reads in flight than L1. Addresses are integers, since they may run past the matrix.
struct Prefetcher {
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

template <class F> constexpr int PANEL_BLOCK_BYTES = F::BLOCK_BYTES * COLUMNS;

template <class F, int ROWS, int PANELS>
INLINE void add_float_block(Floats (&sums)[ROWS][2 * PANELS], const uint8_t* weights, int64_t panel_bytes,
                            const float* x, int64_t stride, Prefetcher& ahead) {
    constexpr int PAIR_BYTES = PANEL_BLOCK_BYTES<F> / (BLOCK / 2);
    _Pragma("GCC unroll 1") for (int pair = 0; pair < BLOCK / 2; pair++, weights += PAIR_BYTES) {
        ahead.fetch<PAIR_BYTES, PANELS>(panel_bytes);
        UNROLL for (int k = 0; k < 2; k++, x++) {
            asm volatile("" : "+r"(x) : : "memory");  // or the compiler mixes the two inputs, and runs out of registers
            Floats w[2 * PANELS];
            UNROLL for (int v = 0; v < 2 * PANELS; v++) w[v] = F::weights_at(weights + v / 2 * panel_bytes, k, v % 2);
            UNROLL for (int row = 0; row < ROWS; row++) {
                const Floats input = splat(x[row * stride]);
                UNROLL for (int v = 0; v < 2 * PANELS; v++) sums[row][v] = multiply_add(input, w[v], sums[row][v]);
            }
        }
    }
}

template <int ROWS, int PANELS>
INLINE void add_pair_block(Floats (&sums)[ROWS][2 * PANELS], const uint8_t* weights, int64_t panel_bytes, const uint16_t* x,
                           int64_t stride, Prefetcher& ahead) {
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

// Adds the bias to a panel's sums [rows][2], `stride` vectors apart, and writes them.
NOINLINE void finish_panel(const Product& p, int first_row, int rows, int panel, const Floats* sums, int stride) {
    const Matrix& m = p.matrix;
    for (int row = 0; row < rows; row++, sums += stride) {
        float* out = p.out.rows + (first_row + row) * p.out.stride;
        Floats pair[2] = {sums[0], sums[1]};
        if (m.bias)
            for (int v = 0; v < 2; v++) pair[v] += load(m.bias + panel * COLUMNS + v * LANES);
        if (m.gated) {
            store_first(out + panel * LANES, activate_gated(p.out.activation, pair[0], pair[1]), m.outputs - panel * LANES);
            continue;
        }
        for (int v = 0, column = panel * COLUMNS; v < 2 && column < m.outputs; v++, column += LANES) {
            const int count = m.outputs - column;
            const Floats result = p.out.holds_gates ? activate_gated(p.out.activation, load_first(out + column, count), pair[v])
                                                    : activate(p.out.activation, pair[v] * p.out.scale);
            store_first(out + column, p.out.add ? result + load_first(out + column, count) : result, count);
        }
    }
}

template <class F, int ROWS, int PANELS>
NOINLINE void multiply_float_tile(const Product& p, int first_row, int panel, Prefetcher ahead) {
    const int64_t panel_bytes = p.matrix.panel_bytes, stride = p.input.stride;
    const uint8_t* weights = p.matrix.data + panel * panel_bytes;
    const int blocks = blocks_of(p.matrix.inputs);
    const int turn = blocks - WIDE_LOOKAHEAD / PANEL_BLOCK_BYTES<F>;
    Floats totals[ROWS][2 * PANELS];
    for (int block = 0; block < blocks;) {
        Floats sums[ROWS][2 * PANELS];
        UNROLL for (auto& row : sums) UNROLL for (Floats& sum : row) sum = Floats{};
        for (const int end = least(block + STRETCH, blocks); block < end; block++, weights += PANEL_BLOCK_BYTES<F>) {
            if (PANELS > 1 && block == turn) ahead.at += (PANELS - 1) * panel_bytes;  // on to the next tile's panels
            const int64_t at = first_row * stride + block * BLOCK;
            if constexpr (F::Inputs::ROUNDED)
                add_pair_block<ROWS, PANELS>(sums, weights, panel_bytes, static_cast<const uint16_t*>(p.input.rounded) + at, stride, ahead);
            else
                add_float_block<F, ROWS, PANELS>(sums, weights, panel_bytes, p.input.values + at, stride, ahead);
        }
        if (block > STRETCH) UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int v = 0; v < 2 * PANELS; v++) sums[row][v] += totals[row][v];
        UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int v = 0; v < 2 * PANELS; v++) totals[row][v] = sums[row][v];
        asm volatile("" : : "r"(totals) : "memory");  // keeps `totals` in memory, which leaves the registers for `sums`
    }
    for (int next = 0; next < PANELS; next++)
        finish_panel(p, first_row, ROWS, panel + next, &totals[0][0] + 2 * next, 2 * PANELS);
}

template <class F> void multiply_float_panels(const Product& p, Span panels) {
    const Matrix& m = p.matrix;
    const Tiles tiles(p.rows, TILE_ROWS);
    // A single tile prefetches weights shortly before it uses them. Several tiles read the same panel from the
    // CPU's cache, and meanwhile each prefetches its share of the next panel.
    const int64_t lead = tiles.count == 1 ? LOOKAHEAD : m.panel_bytes;
    const int64_t share = m.panel_bytes / tiles.count, pace = (63 + tiles.count) / tiles.count;
    for (int panel = panels.first; panel < panels.end; panel++) {
        const uintptr_t start = reinterpret_cast<uintptr_t>(m.data) + panel * m.panel_bytes;
        // A row or two make too few chains of additions to fill the pipeline; a second panel doubles them.
        if (p.rows <= WIDE_ROWS && panel + 1 < panels.end) {
            with_count<WIDE_ROWS>(p.rows, [&](auto rows) { multiply_float_tile<F, rows.value, 2>(p, 0, panel, {start + WIDE_LOOKAHEAD, pace}); });
            panel++;
            continue;
        }
        for (int tile = 0; tile < tiles.count; tile++)
            with_count<TILE_ROWS>(tiles[tile].end - tiles[tile].first, [&](auto rows) {
                multiply_float_tile<F, rows.value, 1>(p, tiles[tile].first, panel, {start + lead + tile * share, pace});
            });
    }
}

// The team shares a product, each thread taking `batch` panels at a time.
void share_product(Team& team, const Product& p, int batch) {
    team.divide(p.matrix.panels, batch, [&](int first, int count) { p.matrix.format->multiply_panels(p, {first, first + count}); });
}

void multiply_floats(Team& team, const Product& p) { share_product(team, p, p.rows <= WIDE_ROWS ? 2 : 1); }
