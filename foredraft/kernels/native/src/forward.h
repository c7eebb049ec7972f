// The forward pass of a Llama-shaped model. Every thread runs it from top to bottom.
#pragma once

// out = x / rms(x) * weight. It may be in place.
void normalise(float* out, const float* x, const float* weight, int size, float eps) {
    Floats squares = {}, tail = {};
    const int whole = size / LANES * LANES;
    for (int i = 0; i < whole; i += LANES) squares = multiply_add(load(x + i), load(x + i), squares);
    for (int i = whole; i < size; i++) tail[i - whole] = x[i];
    const float gain = 1 / __builtin_sqrtf(sum_of(multiply_add(tail, tail, squares)) / float(size) + eps);
    for (int i = 0; i < size; i++) out[i] = x[i] * gain * weight[i];
}

class Forward {
  public:
    Forward(const Weights& weights, const Pass& pass, Team team)
        : weights(weights), shape(weights.shape), pass(pass), team(team), hidden_stride(stride_of(shape.hidden)) {}

    void run() {
        const int rows = pass.row_count;
        for_my(rows, [&](int row) { embed(row); });
        team.wait();
        for (int index = 0; index < shape.layers; index++) {
            const Layer& layer = weights.layers[index];
            for (int tap = 0; tap < pass.tap_count; tap++)
                if (pass.taps[tap] == index) for_my(rows, [&](int row) { copy_state(row, tap); });
            if (layer.skipped) continue;
            const Matrix* m = layer.matrices;
            project(m[QKV], rows, normed(layer.attention_norm), pass.qkv, SET, index * ROLES + QKV);
            pass.halves ? attend<uint16_t>(index) : attend<float>(index);
            project(m[OUTPUT], rows, taken_from(pass.mixed), pass.residual, ADD, index * ROLES + OUTPUT);
            project(m[GATE_UP], rows, normed(layer.mlp_norm), pass.gated, SET, index * ROLES + GATE_UP);
            project(m[DOWN], rows, taken_from(pass.gated), pass.residual, ADD, index * ROLES + DOWN);
        }
        if (pass.output_count) {
            const Source source = {pass.residual, weights.final_norm, pass.output_rows};
            project(weights.head, pass.output_count, source, pass.logits, SET, shape.layers * ROLES);
        }
    }

  private:
    const Weights& weights;
    const Shape& shape;
    const Pass& pass;
    Team team;
    const int64_t hidden_stride;

    struct Source {
        float* rows;
        const float* norm;  // null to take the rows as they are
        const int* picks;   // null for all rows
    };
    Source normed(const float* norm) const { return {pass.residual, norm, nullptr}; }
    static Source taken_from(float* rows) { return {rows, nullptr, nullptr}; }

    template <class Body> INLINE void for_my(int count, Body body) {
        const Span span = team.share(count, team.me);
        for (int item = span.first; item < span.end; item++) body(item);
    }

    void embed(int row) {
        unpack(weights.embedding, pass.rows[row].token, pass.residual + row * hidden_stride);
        float* rotation = pass.rotations + int64_t(row) * shape.rotary;
        for (int i = 0; i < shape.rotary / 2; i++) {
            const float angle = float(pass.rows[row].position) * weights.inv_freq[i];  // in fp32, as transformers has it
            rotation[i] = __builtin_cosf(angle) * shape.rope_scale;
            rotation[shape.rotary / 2 + i] = __builtin_sinf(angle) * shape.rope_scale;
        }
    }

    void copy_state(int64_t row, int tap) {
        float* to = pass.states + (row * pass.tap_count + tap) * shape.hidden;
        __builtin_memcpy(to, pass.residual + row * hidden_stride, 4 * shape.hidden);
    }

    void project(const Matrix& m, int rows, Source source, float* out, Finish finish, int index) {
        const bool integer = m.format == I8 || m.format == I4, paired = m.format == BF16_DOT, is_head = &m == &weights.head;
        // With few rows it is quicker for every thread to prepare them all than to wait for each other.
        const bool own = pass.row_count <= FEW_ROWS;
        Input input = pass.inputs[own ? team.me : 0];
        input.stride = stride_of(m.inputs);
        if (!source.norm) input.values = source.rows;
        const Span span = own ? Span{0, rows} : team.share(rows, team.me);
        for (int row = span.first; row < span.end; row++) {
            if (source.norm) {
                const float* x = source.rows + (source.picks ? source.picks[row] : row) * hidden_stride;
                normalise(input.values + row * input.stride, x, source.norm, shape.hidden, shape.norm_eps);
            }
            if (integer) quantise_row(input, m, row, rows);
            if (paired) round_row(input, row, m.inputs);
        }
        if (!own && (source.norm || integer || paired)) team.wait();
        if (team.me == 0 && pass.moments) add_moments(pass.moments[index], input, rows, m.inputs);
        if (team.me == 0 && is_head && pass.hidden)
            for (int64_t row = 0; row < rows; row++)
                __builtin_memcpy(pass.hidden + row * shape.hidden, input.values + row * input.stride, 4 * shape.hidden);
        if (is_head && pass.moments) return;  // only its inputs were wanted
        multiply(team, {m, input, rows, out, is_head ? m.outputs : stride_of(m.outputs), finish});
        team.wait();
    }

    // Leaves out the first row: a text's first token has activations hundreds of times the usual.
    static void add_moments(float* moments, const Input& input, int rows, int size) {
        for (int row = 1; row < rows; row++)
            for (int i = 0; i < size; i++) {
                const float x = input.values[row * input.stride + i];
                moments[i] += x;
                moments[size + i] += x * x;
            }
    }

    void rotate(float* head, const float* norm, int row) const {
        if (norm) normalise(head, head, norm, shape.head_dim, shape.norm_eps);
        const int half = shape.rotary / 2;
        const float *cos = pass.rotations + int64_t(row) * shape.rotary, *sin = cos + half;
        for (int i = 0; i < half; i++) {
            const float a = head[i], b = head[half + i];
            head[i] = a * cos[i] - b * sin[i];
            head[half + i] = b * cos[i] + a * sin[i];
        }
    }

    // Writes a key or a value, its numbers STRIDE apart.
    template <int STRIDE> void write(float* to, const float* head) const {
        for (int d = 0; d < shape.head_dim; d++) to[d * STRIDE] = head[d];
    }

    template <int STRIDE> void write(uint16_t* to, const float* head) const {
        for (int d = 0; d < shape.head_dim; d += LANES) {
            Floats numbers = {};
            if (d + LANES <= shape.head_dim) numbers = load(head + d);
            else __builtin_memcpy(&numbers, head + d, 4 * (shape.head_dim - d));
            uint16_t halves[LANES];
            store_halves(halves, within_halves(numbers));
            for (int lane = 0; lane < LANES && d + lane < shape.head_dim; lane++) to[(d + lane) * STRIDE] = halves[lane];
        }
    }

    template <class Stored> void rotate_and_store(int index, int row, int head) const {
        const Layer& layer = weights.layers[index];
        const int size = shape.head_dim, group = shape.heads / shape.kv_heads, slot = pass.rows[row].slot;
        float* queries = pass.qkv + row * qkv_stride(shape);
        float *key = queries + (shape.heads + head) * size, *value = key + shape.kv_heads * size;
        for (int member = 0; member < group; member++) rotate(queries + (head * group + member) * size, layer.query_norm, row);
        rotate(key, layer.key_norm, row);
        Stored* page = static_cast<Stored*>(pass.rows[row].pages[slot / PAGE]);
        write<PAGE>(page + keys_at(shape, index, head) + slot % PAGE, key);
        write<1>(page + values_at(shape, index, head) + slot % PAGE * round_up(size, BLOCK), value);
    }

    template <class Stored> void attend(int index) {
        const int rows = pass.row_count, items = shape.kv_heads * pass.tile_count, segments = pass.segments;
        for_my(rows * shape.kv_heads, [&](int item) { rotate_and_store<Stored>(index, item % rows, item / rows); });
        team.wait();
        float* scratch = pass.scratch + team.me * pass.scratch_floats;
        const auto attention = [&](int item) {
            const int64_t place = int64_t(pass.shares_heads ? item : team.me) * segments * TILE_ROWS * partial_floats(shape);
            return Attention<Stored>(shape, pass, index, weights.layers[index].window, pass.tiles[item % pass.tile_count],
                                     item / pass.tile_count, pass.partials + place);
        };
        if (pass.shares_heads) {
            // A segment's tiles follow each other, so that only the first reads it from memory.
            team.divide(items * segments, 1, [&](int part, int) {
                const int tiles = pass.tile_count, head = part / tiles / segments;
                attention(head * tiles + part % tiles).sum_segment(part / tiles % segments, scratch);
            });
            team.wait();
            for_my(items, [&](int item) { attention(item).merge(); });
        } else {
            team.divide(items, 1, [&](int item, int) {
                const Attention<Stored> whole = attention(item);
                for (int segment = 0; segment < segments; segment++) whole.sum_segment(segment, scratch);
                whole.merge();
            });
        }
        team.wait();
    }
};

void forward(const Weights& weights, const Pass& pass) {
    as_team(pass.threads, pass.counters, [&](Team team) { Forward(weights, pass, team).run(); });
}

void apply(const Matrix& m, const Input& input, int rows, float* out, Counter* counters, int threads) {
    for (int row = 0; row < rows; row++) quantise_row(input, m, row, rows);
    as_team(threads, counters, [&](Team team) { multiply(team, {m, input, rows, out, m.outputs, SET}); });
}
