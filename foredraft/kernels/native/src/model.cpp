#include "model.h"

#include <algorithm>

#include "plan.h"

Model::Model(const Isa& isa, const Shape& s, const int64_t* windows, int threads)
    : shared(std::make_shared<Shared>(s)), isa(isa), threads(threads), layers(s.layers) {
    weights.shape = s;
    weights.layers = layers.data();
    for (int index = 0; index < s.layers; index++) {
        require(windows[index] >= 0, "a sliding window is negative");
        layers[index].window = windows[index] < s.context ? int(windows[index]) : 0;
    }
}

Layer& Model::layer_at(int64_t index) {
    require(0 <= index && index < shape().layers, "there is no such layer");
    return layers[index];
}

Format Model::set_matrix(int64_t layer, int64_t role, const std::vector<Part>& parts, const float* bias, int64_t bias_count,
                         int64_t widest) {
    require(widest == F32 || widest == BF16 || widest == I8 || widest == I4, "the dtype is float32, bfloat16, int8 or int4");
    require(0 <= role && role <= HEAD, "there is no such matrix");
    const Shape& s = shape();
    const int mixed_size = s.heads * s.head_dim, qkv_size = mixed_size + 2 * s.kv_heads * s.head_dim;
    const int inputs[] = {s.hidden, mixed_size, s.hidden, s.intermediate, s.hidden, s.hidden};
    const int outputs[] = {qkv_size, s.hidden, s.intermediate, s.hidden, s.vocab, s.vocab};
    require(!bias || bias_count == outputs[role] * (role == GATE_UP ? 2 : 1), "its bias doesn't match the config");
    Matrix& place = role == EMBEDDING ? weights.embedding : role == HEAD ? weights.head : layer_at(layer).matrices[role];
    const auto too_wide = [&](const Part& part) { return part.format != I4 && part.format != widest; };
    const bool narrowed = widest >= I8 && std::any_of(parts.begin(), parts.end(), too_wide);
    Arena &home = role == EMBEDDING ? shared->embedding : arena, temporary;
    const Matrix exact = pack_matrix(narrowed ? temporary : home, isa.lanes, parts, bias, inputs[role], outputs[role],
                                     role == GATE_UP, threads);
    place = narrowed ? allocate_matrix(home, isa.lanes, Format(widest), exact.inputs, exact.outputs, exact.gated, bias) : exact;
    if (narrowed) isa.quantise(exact, place, nullptr, nullptr, threads);
    if (widest == BF16 && place.format == BF16 && isa.bf16_dots) place.format = BF16_DOT;
    if (role == EMBEDDING && !weights.head.data) weights.head = place;
    return place.format;
}

void Model::set_vector(int64_t layer, int64_t which, const float* from, int64_t count) {
    require(0 <= which && which <= INV_FREQ, "there is no such vector");
    const Shape& s = shape();
    Layer& l = layer_at(layer);
    float** places[] = {&l.attention_norm, &l.mlp_norm, &l.query_norm, &l.key_norm, &weights.final_norm, &weights.inv_freq};
    const int sizes[] = {s.hidden, s.hidden, s.head_dim, s.head_dim, s.hidden, s.rotary / 2};
    require(from && count == sizes[which], "its size doesn't match the config");
    *places[which] = copy_of(from, count);
}

float* Model::copy_of(const float* from, int64_t count) {
    return from ? std::copy_n(from, count, arena.take<float>(count)) - count : nullptr;
}

void Model::require_complete() const {
    bool complete = weights.embedding.data && weights.final_norm && weights.inv_freq;
    for (const Layer& layer : layers) {
        if (layer.skipped) continue;
        complete = complete && layer.attention_norm && layer.mlp_norm;
        for (const Matrix& matrix : layer.matrices) complete = complete && matrix.data;
    }
    require(complete, "the model's weights are not all loaded");
}

int64_t Model::weight_bytes() const {
    int64_t total = weights.head.panels * weights.head.panel_bytes;
    for (const Layer& layer : layers)
        for (const Matrix& matrix : layer.matrices) total += matrix.panels * matrix.panel_bytes;
    return total;
}

void Model::forward(const int64_t* words, int64_t count, float* logits, int64_t logit_count, float* hidden,
                    int64_t hidden_count, const Taps& taps, float** moments) {
    require_complete();
    const Shape& s = shape();
    Plan plan(s, isa.tile_rows, shared->caches, words, count);
    const int64_t rows = plan.rows.size(), outputs = plan.output_rows.size();
    require(moments || (logit_count == outputs * weights.head.outputs && (logits || !outputs)), "the logits have the wrong size");
    require(!hidden || hidden_count == outputs * s.hidden, "the hidden states have the wrong size");
    for (int64_t layer : taps.layers) layer_at(layer);
    require(taps.count == rows * int64_t(taps.layers.size()) * s.hidden && (taps.states || !taps.count),
            "the layers' states have the wrong size");
    if (!rows) return;

    // The padding of a buffer's rows is never written, so it stays zero: each keeps one stride.
    const int64_t mixed_size = s.heads * s.head_dim;
    const int64_t widest = round_up(stride_of(std::max<int64_t>({s.hidden, mixed_size, s.intermediate})), BLOCK);
    const int64_t copies = rows <= FEW_ROWS ? threads : 1;
    const int64_t own_values = rows * stride_of(s.hidden), own_rounded = rows * widest;  // two bytes an input suit any format
    float* all_values = values.sized<float>(copies * own_values);
    uint16_t* all_rounded = rounded.sized<uint16_t>(copies * own_rounded);
    std::vector<Input> inputs;
    for (int64_t i = 0; i < copies; i++) inputs.push_back({all_values + i * own_values, all_rounded + i * own_rounded, 0});
    std::vector<Counter> counters(stages_of(s) * threads);

    Pass pass = {};
    pass.rows = plan.rows.data();
    pass.output_rows = plan.output_rows.data();
    pass.tiles = plan.tiles.data();
    pass.row_count = int(rows);
    pass.output_count = int(outputs);
    pass.tile_count = int(plan.tiles.size());
    pass.threads = threads;
    pass.rotations = rotations.sized<float>(rows * s.rotary);
    pass.residual = residual.sized<float>(rows * stride_of(s.hidden));
    pass.qkv = qkv.sized<float>(rows * qkv_stride(s));
    pass.mixed = mixed.sized<float>(rows * stride_of(mixed_size));
    pass.gated = gated.sized<float>(rows * stride_of(s.intermediate));
    pass.inputs = inputs.data();
    pass.score_stride = stride_of(plan.most_slots);
    pass.scratch_floats = isa.tile_rows * (pass.score_stride + round_up(s.head_dim, BLOCK));
    pass.scratch = scratch.sized<float>(threads * pass.scratch_floats);
    pass.halves = shared->caches.halves();
    pass.segments = int(round_up(plan.most_slots, SEGMENT) / SEGMENT);
    const int64_t items = int64_t(s.kv_heads) * pass.tile_count;  // too few would leave threads idle at the end
    pass.shares_heads = threads > 1 && pass.segments > 1 && items < 8 * threads;
    pass.partials = partials.sized<float>((pass.shares_heads ? items : threads) * pass.segments * isa.tile_rows * partial_floats(s));
    pass.counters = counters.data();
    pass.logits = logits;
    pass.hidden = hidden;
    pass.taps = taps.layers.data();
    pass.tap_count = int(taps.layers.size());
    pass.states = taps.states;
    pass.moments = moments;
    isa.forward(weights, pass);
    plan.commit();
}

void Model::token_vectors(bool output, const std::vector<int64_t>& tokens, float* out, int64_t count) const {
    require_complete();
    const Matrix& m = output ? weights.head : weights.embedding;
    require(count == int64_t(tokens.size()) * m.inputs && (out || !count), "the vectors have the wrong size");
    for (int64_t token : tokens) require(0 <= token && token < m.outputs, "a token id is out of range");
    for (size_t i = 0; i < tokens.size(); i++) isa.unpack(m, int(tokens[i]), out + i * m.inputs);
}

// For each matrix, then the head: the sums of its inputs over the sample, then of their squares.
std::vector<std::vector<float>> Model::moments_of(const std::vector<int64_t>& sample) {
    std::vector<std::vector<float>> moments;
    for (const Layer& layer : layers)
        for (const Matrix& matrix : layer.matrices) moments.emplace_back(2 * matrix.inputs);
    moments.emplace_back(2 * shape().hidden);
    std::vector<float*> places;
    for (std::vector<float>& sums : moments) places.push_back(sums.data());

    const int64_t size = sample.size();
    std::vector<int64_t> words = {0, size, 0, size};
    words.insert(words.end(), sample.begin(), sample.end());
    words[0] = shared->caches.open();
    try {
        forward(words.data(), words.size(), nullptr, 0, nullptr, 0, {}, places.data());
    } catch (...) {
        shared->caches.close(words[0]);
        throw;
    }
    shared->caches.close(words[0]);
    return moments;
}

std::shared_ptr<Model> Model::low_bit_copy(int64_t format, int64_t vocab, const std::vector<int64_t>& skipped,
                                           const std::vector<int64_t>& sample) {
    require_complete();
    require(format == I8 || format == I4, "a low-bit copy is int8 or int4");
    require(1 <= vocab && vocab <= weights.head.outputs, "the copy's vocabulary must be part of the model's");
    require(sample.size() != 1 && sample.size() <= 1024, "a sample has from 2 to 1024 tokens");
    const Shape& s = shape();
    const std::vector<int64_t> no_windows(s.layers);
    const auto copy = std::make_shared<Model>(isa, s, no_windows.data(), threads);
    copy->shared = shared;
    for (int64_t index : skipped) copy->layer_at(index).skipped = true;
    const auto moments = sample.empty() ? std::vector<std::vector<float>>() : moments_of(sample);

    const auto convert = [&](const Matrix& from, int outputs, int index) {
        const bool fitted = !moments.empty();
        const Matrix to = allocate_matrix(copy->arena, isa.lanes, Format(format), from.inputs, outputs, from.gated,
                                          from.bias || fitted);
        std::vector<float> means(round_up(from.inputs, BLOCK)), variances(means.size());
        if (fitted) {
            const float count = float(sample.size() - 1);
            float typical = 0;
            for (int k = 0; k < from.inputs; k++) {
                means[k] = moments[index][k] / count;
                variances[k] = std::max(moments[index][from.inputs + k] / count - means[k] * means[k], 0.0f);
                typical += variances[k] / float(from.inputs);
            }
            for (float& variance : variances) variance += 0.3f * typical;  // a short sample misses rare inputs
        }
        isa.quantise(from, to, fitted ? means.data() : nullptr, fitted ? variances.data() : nullptr, threads);
        return to;
    };
    for (int index = 0; index < s.layers; index++) {
        const Layer& from = layers[index];
        Layer& to = copy->layers[index];
        to.skipped |= from.skipped;
        if (to.skipped) continue;
        to = {{}, copy->copy_of(from.attention_norm, s.hidden), copy->copy_of(from.mlp_norm, s.hidden),
              copy->copy_of(from.query_norm, s.head_dim), copy->copy_of(from.key_norm, s.head_dim), from.window, false};
        for (int role = 0; role < ROLES; role++)
            to.matrices[role] = convert(from.matrices[role], from.matrices[role].outputs, index * ROLES + role);
    }
    copy->weights.embedding = weights.embedding;
    copy->weights.head = convert(weights.head, int(vocab), s.layers * ROLES);
    copy->weights.final_norm = copy->copy_of(weights.final_norm, s.hidden);
    copy->weights.inv_freq = copy->copy_of(weights.inv_freq, s.rotary / 2);
    return copy;
}
