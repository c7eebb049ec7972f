// Rounds weights and activations to blocks of 32 integers with a scale, like GGUF's Q8_0 and Q4_0.
#pragma once

// A row's scales depend on that row alone, so integer products are row-invariant too.
void quantise_row(const Input& input, const Matrix& m, int row, int rows) {
    const int blocks = int(round_up(m.inputs, BLOCK) / BLOCK), offset = level_offset(m.format);
    const Span tile = Tiles(rows, INTEGER_ROWS).around(row);
    const float* x = input.values + row * input.stride;
    RoundedBlock* out = static_cast<RoundedBlock*>(input.rounded) + int64_t(tile.first) * blocks + (row - tile.first);
    for (int block = 0; block < blocks; block++, x += BLOCK, out += tile.end - tile.first) {
        Floats largest = {}, sum = {};
        UNROLL for (int k = 0; k < BLOCK; k += LANES) largest = most(largest, magnitude(load(x + k)));
        const float limit = most_of(largest), gain = limit > 1e-30f ? 127 / limit : 0;
        uint32_t levels[BLOCK];
        UNROLL for (int k = 0; k < BLOCK; k += LANES) {
            store(levels + k, Words(load(x + k) * gain + ROUNDER));
            sum += nearest(load(x + k) * gain);
        }
        _Pragma("GCC unroll 1") for (int k = 0; k < BLOCK; k++) out->levels[k] = int8_t(levels[k]);  // a loop, for the compiler to pack
        const float total = sum_of(sum);  // NaN if any value is, and then so is the scale
        out->excess = total == total ? int32_t(total) * offset : 0;
        out->scale = total == total ? limit / 127 : total;
    }
}

// To the nearest bf16, and to the even one of two.
void round_row(const Input& input, int row, int size) {
    using Shorts = uint16_t __attribute__((vector_size(2 * LANES)));
    for (int64_t at = row * input.stride, end = at + round_up(size, BLOCK); at < end; at += LANES) {
        const Words bits = load<Words>(input.values + at);
        store(static_cast<uint16_t*>(input.rounded) + at, __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Shorts));
    }
}

INLINE Floats inverse_or_zero(Floats x) { return magnitude(x) > 1e-30f ? 1.0f / x : Floats{}; }

template <Format F> INLINE Floats level_of(Floats weight, Floats gain) {
    return clamp(nearest(weight * gain), F == I8 ? -127 : -8, F == I8 ? 127 : 7);
}

// The scale of each column's block. It tries several levels for the largest weight, clipped or not,
// and keeps the scale with the least weighted squared error.
template <Format F> INLINE Floats best_scale(const Floats (&weights)[BLOCK], const Floats (&importance)[BLOCK]) {
    Floats high = {}, low = {};
    for (Floats weight : weights) high = most(high, weight), low = least(low, weight);
    const Floats extreme = -low > high ? low : high;
    constexpr float NIBBLES[9] = {-8, -7, -7.3f, -7.65f, -8.35f, -8.7f, -9.2f, 7, 7.4f};
    constexpr float BYTES[9] = {127, 127.5f, 126.4f, 125.7f, 125, 124.2f, 123.4f, 122.6f, 121.8f};
    const auto& levels = F == I8 ? BYTES : NIBBLES;
    Floats best = extreme / levels[0], best_fit = {};
    const Floats unit = inverse_or_zero(extreme);
    constexpr int AT_ONCE = 3;  // for enough chains of additions
    for (int first = 0; first < 9; first += AT_ONCE) {
        Floats cross[AT_ONCE] = {}, square[AT_ONCE] = {};
        _Pragma("GCC unroll 1") for (int k = 0; k < BLOCK; k++)
            UNROLL for (int i = 0; i < AT_ONCE; i++) {
                const Floats q = level_of<F>(weights[k], unit * levels[first + i]), weighted = q * importance[k];
                cross[i] += weighted * weights[k];  // not fused, so that every instruction set picks alike
                square[i] += weighted * q;
            }
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            const Floats scale = cross[i] * inverse_or_zero(square[i]), fit = scale * cross[i];
            best = fit > best_fit * 1.0000003f ? scale : best;  // a tie, but for rounding, goes to the earlier
            best_fit = most(best_fit, fit);
        }
    }
    return best;
}

// One vector of a panel's weights for each input of a block, from any format.
INLINE void read_block(const Matrix& m, int panel, int block, int vector, Floats (&weights)[BLOCK]) {
    const uint8_t* from = m.data + panel * m.panel_bytes + block * block_bytes(m.format, COLUMNS);
    if (m.format != I8 && m.format != I4) {
        UNROLL for (int k = 0; k < BLOCK; k++) weights[k] = float_weights_at(m.format, from, k, vector);
        return;
    }
    const Floats scale = load_halves(from + 2 * vector * LANES);
    const int per_lane = m.format == I8 ? 4 : 8, zero = m.format == I8 ? 128 : 8;
    for (int step = 0; step < BLOCK / per_lane; step++) {
        const Words packed = load<Words>(from + 2 * COLUMNS + (step * 2 + vector) * 4 * LANES);
        for (int i = 0; i < per_lane; i++)
            weights[step * per_lane + i] = to_floats(Ints(packed >> (i % 4 * 8 + i / 4 * 4) & (2 * zero - 1)) - zero) * scale;
    }
}

template <Format F>
void quantise_vector(const Matrix& from, const Matrix& to, int panel, int vector, const float* means,
                     const float* variances) {
    Floats drift = {};  // what the rounding takes from the output at the mean input
    for (int block = 0; block * BLOCK < from.inputs; block++) {
        Floats weights[BLOCK], importance[BLOCK];
        read_block(from, panel, block, vector, weights);
        // With nothing known of the inputs, int4 heeds large weights most: clipping them harms a model more than their error shows.
        for (int k = 0; k < BLOCK; k++)
            importance[k] = variances ? splat(variances[block * BLOCK + k]) : F == I4 ? weights[k] * weights[k] : splat(1);
        uint8_t* out = to.data + panel * to.panel_bytes + block * block_bytes(F, COLUMNS);
        const Floats wanted = best_scale<F>(weights, importance);
        store_halves(reinterpret_cast<uint16_t*>(out) + vector * LANES, within_halves(wanted));
        const Floats scale = load_halves(out + 2 * vector * LANES), gain = inverse_or_zero(scale);
        constexpr int PER_LANE = F == I8 ? 4 : 8;
        for (int step = 0; step < BLOCK / PER_LANE; step++) {
            Words packed = {};
            UNROLL for (int i = 0; i < PER_LANE; i++) {
                const int k = step * PER_LANE + i;
                const Floats q = level_of<F>(weights[k], gain);
                packed |= (nearest_bits(q) + (F == I8 ? 128 : 8)) << (i % 4 * 8 + i / 4 * 4);
                if (means) drift += (weights[k] - q * scale) * means[block * BLOCK + k];
            }
            store(out + 2 * COLUMNS + (step * 2 + vector) * 4 * LANES, packed);
        }
    }
    const int column = panel * COLUMNS + vector * LANES;
    if (to.bias) store(to.bias + column, from.bias ? load(from.bias + column) + drift : drift);
}

void quantise(const Matrix& from, const Matrix& to, const float* means, const float* variances,
              [[maybe_unused]] int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, 2)
    for (int half = 0; half < 2 * to.panels; half++)
        (to.format == I8 ? quantise_vector<I8> : quantise_vector<I4>)(from, to, half / 2, half % 2, means, variances);
}
