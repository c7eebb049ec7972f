// Attention over a paged cache, for rows that may be nodes of a tree.
//
// A score is one sum over a head's dimensions, wherever its key is stored. The softmax and the sum
// of values then run over positions, not slots, so a node gets the bits that it would get alone.
#pragma once

// sums[q][0 .. COLUMNS) (+)= sum over i of a[q][i] * b[i][0 .. COLUMNS), for i in order.
template <int QUERIES, bool RESUME>
INLINE void accumulate(float* sums, int64_t sums_stride, const float* a, int64_t a_stride, const float* b,
                       int64_t b_stride, int count, const float* next) {
    Floats held[QUERIES][2];
    UNROLL for (int q = 0; q < QUERIES; q++)
        UNROLL for (int v = 0; v < 2; v++) held[q][v] = RESUME ? load(sums + q * sums_stride + v * LANES) : Floats{};
    Ahead ahead = {reinterpret_cast<uintptr_t>(next), 64};
    for (int i = 0; i < count; i++, b += b_stride) {
        ahead.fetch<4 * COLUMNS, 1>(0);
        const Floats pair[2] = {load(b), load(b + LANES)};
        UNROLL for (int q = 0; q < QUERIES; q++) {
            const Floats factor = splat(a[q * a_stride + i]);
            UNROLL for (int v = 0; v < 2; v++) held[q][v] = multiply_add(factor, pair[v], held[q][v]);
        }
    }
    UNROLL for (int q = 0; q < QUERIES; q++)
        UNROLL for (int v = 0; v < 2; v++) store(sums + q * sums_stride + v * LANES, held[q][v]);
}

// Turns scores [first, end) into unnormalised weights, and returns their sum.
float softmax(float* scores, int first, int end, float scale) {
    const int start = first / LANES * LANES, stop = int(round_up(end, LANES));
    for (int p = start; p < first; p++) scores[p] = -__builtin_inff();
    for (int p = end; p < stop; p++) scores[p] = -__builtin_inff();
    Floats largest = load(scores + start), sum = {};
    for (int p = start; p < stop; p += LANES) largest = most(largest, load(scores + p));
    const float top = most_of(largest);
    for (int p = start; p < stop; p += LANES) {
        const Floats weights = exponential((load(scores + p) - top) * scale);
        store(scores + p, weights);
        sum += weights;
    }
    return sum_of(sum);
}

// One tile of queries against one key-value head.
class Attention {
  public:
    Attention(const Shape& shape, const Pass& pass, float* scratch, int layer, int window, QueryTile tile, int head)
        : shape(shape), pass(pass), tile(tile), head(head), window(window), group(shape.heads / shape.kv_heads),
          padded(int(round_up(shape.head_dim, BLOCK))), keys(keys_at(shape, layer, head)),
          values(values_at(shape, layer, head)), pages(row_of(0).pages), queries(scratch),
          sums(queries + TILE_ROWS * padded), scores(sums + TILE_ROWS * padded) {}

    void run() {
        // Every query sees the positions in `shared`, each in its own slot; `seen` covers all their slots.
        Span shared = {0, row_of(0).trunk}, seen = {first_seen(0), 0};
        for (int q = 0; q < tile.count; q++) {
            shared = {most(shared.first, first_seen(q)), least(shared.end, row_of(q).trunk)};
            seen = {least(seen.first, first_seen(q)), most(seen.end, row_of(q).slot + 1)};
            __builtin_memcpy(queries + q * padded, place(pass.qkv, qkv_stride(shape), q), 4 * shape.head_dim);
        }
        if (shared.first >= shared.end) shared = {0, 0};
        __builtin_memset(sums, 0, 4 * tile.count * padded);
        with_count<TILE_ROWS>(tile.count, [&](auto count) { score<count.value>(seen); });

        float totals[TILE_ROWS];
        for (int q = 0; q < tile.count; q++) {
            const Row& row = row_of(q);
            float* own = scores + q * pass.score_stride;
            for (int p = row.trunk; p <= row.position; p++) own[p] = own[row.branch[p - row.trunk]];
            totals[q] = softmax(own, first_seen(q), row.position + 1, 1 / __builtin_sqrtf(float(shape.head_dim)));
            add_own_values(q, {first_seen(q), shared.first});
        }
        with_count<TILE_ROWS>(tile.count, [&](auto count) { add_shared_values<count.value>(shared); });
        for (int q = 0; q < tile.count; q++) {
            add_own_values(q, {most(shared.end, first_seen(q)), row_of(q).position + 1});
            float* out = place(pass.mixed, stride_of(shape.heads * shape.head_dim), q);
            for (int d = 0; d < shape.head_dim; d += LANES)
                store_first(out + d, load(sums + q * padded + d) / totals[q], shape.head_dim - d);
        }
    }

    static int64_t qkv_stride(const Shape& s) { return stride_of((s.heads + 2 * s.kv_heads) * s.head_dim); }

  private:
    const Shape& shape;
    const Pass& pass;
    const QueryTile tile;
    const int head, window, group, padded;
    const int64_t keys, values;
    float* const* pages;
    float *queries, *sums, *scores;

    const Row& row_of(int q) const { return pass.rows[(tile.first + q) / group]; }
    int first_seen(int q) const { return window ? most(row_of(q).position + 1 - window, 0) : 0; }

    float* place(float* rows, int64_t stride, int q) const {
        return rows + (tile.first + q) / group * stride + (head * group + (tile.first + q) % group) * shape.head_dim;
    }

    template <int QUERIES> __attribute__((noinline)) void score(Span slots) {
        for (int page = slots.first / PAGE; page * PAGE < slots.end; page++) {
            const float* next = (page + 1) * PAGE < slots.end ? pages[page + 1] + keys : pages[slots.first / PAGE] + values;
            for (int slot = 0; slot < PAGE && page * PAGE + slot < slots.end; slot += COLUMNS)
                accumulate<QUERIES, false>(scores + page * PAGE + slot, pass.score_stride, queries, padded,
                                           pages[page] + keys + slot, PAGE, shape.head_dim, next + slot * shape.head_dim);
        }
    }

    template <int QUERIES> __attribute__((noinline)) void add_shared_values(Span positions) {
        for (int p = positions.first, end; p < positions.end; p = end) {
            end = least((p / PAGE + 1) * PAGE, positions.end);
            const float* next = pages[(end < positions.end ? end : p) / PAGE] + values;
            for (int d = 0; d < shape.head_dim; d += COLUMNS)
                accumulate<QUERIES, true>(sums + d, padded, scores + p, pass.score_stride, value_at(p) + d, padded,
                                          end - p, next + d * PAGE);
        }
    }

    void add_own_values(int q, Span positions) {
        const Row& row = row_of(q);
        for (int p = positions.first; p < positions.end; p++) {
            const float* value = value_at(p < row.trunk ? p : row.branch[p - row.trunk]);
            const Floats weight = splat(scores[q * pass.score_stride + p]);
            for (int d = 0; d < shape.head_dim; d += LANES)
                store(sums + q * padded + d, multiply_add(weight, load(value + d), load(sums + q * padded + d)));
        }
    }

    const float* value_at(int slot) const { return pages[slot / PAGE] + values + slot % PAGE * padded; }
};
