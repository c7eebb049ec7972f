// Checks the kernels through the C interface alone, so that it can run where there is no Python.
// `driver LIBRARY` prints a line for each instruction set and format: the two, and a digest of the logits.
#include <dlfcn.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <type_traits>

#include "half.h"
#include "model.h"

using Numbers = std::vector<float>;
using Words = std::vector<int64_t>;

// No size is a whole number of panels or blocks, and INTERMEDIATE is more than one stretch of blocks.
constexpr int VOCAB = 61, HIDDEN = 44, INTERMEDIATE = 134, LAYERS = 2, HEADS = 2, HEAD_DIM = 20, WINDOW = 37;
constexpr int MOST_ROWS = 13, LENGTH = MOST_ROWS * (MOST_ROWS + 1) / 2;  // one row more than any tile
const char* const FORMATS[] = {"float32", "float16", "bfloat16", "int8", "int4", "bf16-dots"};

void* library;
char trial[64];

void expect(bool holds, const char* otherwise) {
    if (holds) return;
    std::fprintf(stderr, "%s: %s\n", trial, otherwise);
    std::exit(1);
}

// Every integer of the interface has 64 bits.
template <class T> using Wide = std::conditional_t<std::is_integral_v<T> || std::is_enum_v<T>, int64_t, T>;

template <class Result, class... Arguments> Result invoke(const char* name, Arguments... arguments) {
    void* function = dlsym(library, name);
    expect(function, name);
    return reinterpret_cast<Result (*)(Wide<Arguments>...)>(function)(arguments...);
}

template <class... Arguments> int64_t call(const char* name, Arguments... arguments) {
    const int64_t result = invoke<int64_t>(name, arguments...);
    expect(result >= 0, invoke<const char*>("fd_error"));
    return result;
}

struct Random {
    uint64_t state;

    uint32_t next() { return (state = state * 6364136223846793005u + 1442695040888963407u) >> 40; }

    Numbers around(float centre, float reach, int count) {
        Numbers numbers(count);
        for (float& number : numbers) number = centre + reach * (float(next()) * 0x1p-23f - 1);
        return numbers;
    }
};

template <class T> Part part_of(const std::vector<T>& values, Format format) {
    return {reinterpret_cast<const uint8_t*>(values.data()), int64_t(values.size() * sizeof(T)), format};
}

int64_t random_model(int isa, Format format, int threads) {
    constexpr int MIXED = HEADS * HEAD_DIM;
    const Words sizes = {VOCAB, HIDDEN, INTERMEDIATE, LAYERS, HEADS, HEADS, HEAD_DIM, HEAD_DIM, 2 * SEGMENT, 0, WINDOW};
    const int64_t model = call("fd_create", isa, threads, sizes.data(), sizes.size(), 1e-5, 1.0);
    Random random = {1};
    const auto matrix = [&](int layer, int role, int inputs, int outputs) {
        const Numbers weights = random.around(0, 2 / std::sqrt(float(inputs)), inputs * outputs);
        const Numbers bias = random.around(0, 0.2f, outputs);
        std::vector<uint16_t> halves;
        for (float weight : weights) halves.push_back(format == F16 ? half_of_float(weight) : bits_of_float(weight) >> 16);
        const Part part = format == F16 ? part_of(halves, F16) : format == BF16 || format == BF16_DOT ? part_of(halves, BF16) : part_of(weights, F32);
        call("fd_set_matrix", model, layer, role, &part, 1, role == QKV ? bias.data() : nullptr, outputs, format == BF16_DOT ? BF16 : F32);
    };
    const auto vector = [&](int layer, Vector which, int size) {
        call("fd_set_vector", model, layer, which, random.around(0.7f, 0.5f, size).data(), size);
    };
    matrix(0, EMBEDDING, HIDDEN, VOCAB);
    vector(0, FINAL_NORM, HIDDEN);
    vector(0, INV_FREQ, HEAD_DIM / 2);
    for (int layer = 0; layer < LAYERS; layer++) {
        vector(layer, ATTENTION_NORM, HIDDEN);
        vector(layer, MLP_NORM, HIDDEN);
        matrix(layer, QKV, HIDDEN, 3 * MIXED);
        matrix(layer, OUTPUT, MIXED, HIDDEN);
        matrix(layer, GATE_UP, HIDDEN, 2 * INTERMEDIATE);
        matrix(layer, DOWN, INTERMEDIATE, HIDDEN);
    }
    if (format != I8 && format != I4) return model;
    call("fd_use_halves", model);
    return call("fd_low_bit_copy", model, format, VOCAB, nullptr, 0, nullptr, 0);
}

struct Feed {
    int64_t cache;
    Words tokens, nodes = {}, parents = {};
};

// The logits of every row.
Numbers forward(int64_t model, const std::vector<Feed>& feeds) {
    Words words;
    int64_t rows = 0;
    for (const Feed& feed : feeds) {
        const int64_t tokens = feed.tokens.size(), nodes = feed.nodes.size();
        for (const Words& part : {Words{feed.cache, tokens, nodes, tokens + nodes}, feed.tokens, feed.nodes, feed.parents})
            for (int64_t word : part) words.push_back(word);
        rows += tokens + nodes;
    }
    Numbers logits(rows * VOCAB);
    call("fd_forward", model, words.data(), words.size(), logits.data(), logits.size(), nullptr, 0, nullptr, 0, nullptr, 0);
    return logits;
}

// The logits of a text, a token at a time, once it is sure that no other way to feed it changes a bit.
Numbers invariant_logits(int isa, Format format) {
    Random random = {2};
    Words text(LENGTH);
    for (int64_t& token : text) token = random.next() % VOCAB;
    const auto slice = [&](int first, int count) { return Words(text.data() + first, text.data() + first + count); };

    Numbers alone;
    const int64_t plain = random_model(isa, format, 1), steps = call("fd_open", plain);
    for (int64_t token : text)
        for (float logit : forward(plain, {{steps, {token}}})) alone.push_back(logit);
    const auto same = [&](const Numbers& logits, int row, int position, int count) {
        return !std::memcmp(&logits[row * VOCAB], &alone[position * VOCAB], sizeof(float) * count * VOCAB);
    };

    const int64_t model = random_model(isa, format, 2), chunks = call("fd_open", model);
    for (int first = 0, rows = 1; rows <= MOST_ROWS; first += rows++)
        expect(same(forward(model, {{chunks, slice(first, rows)}}), 0, first, rows), "a chunk differs from single steps");

    // The text goes on through nodes 1, 3 and 4, across a page's end, and a prompt shares the pass.
    const Feed tree = {call("fd_fork", model, chunks, 62), {}, {7, text[62], 8, text[63], text[64]}, {-1, -1, 0, 1, 3}};
    const Numbers batch = forward(model, {tree, {call("fd_open", model), slice(0, 40)}});
    expect(same(batch, 1, 62, 1) && same(batch, 3, 63, 2), "a tree differs from single steps");
    expect(same(batch, 5, 0, 40), "a prompt in a batch differs from single steps");

    // Threads share a head's segments for one row, and not for many.
    while (text.size() < SEGMENT + 6) text.push_back(random.next() % VOCAB);
    const int64_t whole = call("fd_open", plain);
    const Numbers at_once = forward(plain, {{whole, text}});
    forward(model, {{chunks, slice(LENGTH, SEGMENT + 5 - LENGTH)}});
    const Numbers last = forward(model, {{chunks, {text.back()}}});
    expect(!std::memcmp(last.data(), &at_once[(SEGMENT + 5) * VOCAB], sizeof(float) * VOCAB), "shared segments differ");
    alone.insert(alone.end(), last.begin(), last.end());
    return alone;
}

double relative_error(const Numbers& got, const Numbers& wanted) {
    double error = 0, size = 0;
    for (size_t i = 0; i < got.size(); i++) {
        error += (got[i] - wanted[i]) * (got[i] - wanted[i]);
        size += wanted[i] * wanted[i];
    }
    return std::sqrt(error / size);
}

// The largest levels times the largest inputs, with each pair of signs: a 16-bit sum that is too long overflows.
void check_extremes(int isa) {
    Numbers rows(2 * BLOCK, 127), products(4);
    for (int k = 0; k < BLOCK; k++) rows[k] = -127;
    const Part weight = part_of(rows, F32);
    call("fd_apply", call("fd_create_linear", isa, 1, &weight, BLOCK, 2, 0), rows.data(), rows.size(), products.data(), 4);
    constexpr float MOST = 127 * 127 * BLOCK;
    expect(products == Numbers{MOST, -MOST, -MOST, MOST}, "the largest products are wrong");
}

int main(int count, char** arguments) {
    expect(count == 2, "name the library");
    library = dlopen(arguments[1], RTLD_NOW);
    expect(library, dlerror());
    Numbers portable[BF16_DOT + 1];
    for (int isa = 0; const char* name = invoke<const char*>("fd_isa", isa); isa++)
        for (Format format : {F32, F16, BF16, I8, I4, BF16_DOT}) {
            if (format == BF16_DOT && isa && !std::strstr(name, "bf16")) continue;
            std::snprintf(trial, sizeof trial, "%s %s", name, FORMATS[format]);
            const Numbers logits = invariant_logits(isa, format);
            if (isa == 0) portable[format] = logits;
            // Where inputs are rounded, one's last bit can move it to the next level.
            expect(relative_error(logits, portable[format]) < (format >= I8 ? 1e-2 : 1e-5),
                   "the logits are far from the portable path's");
            const double rounding[] = {1e-5, 5e-3, 5e-2, 8e-2, 0.5, 5e-2};
            expect(relative_error(logits, portable[F32]) < rounding[format], "the logits are far from float32's");
            if (format == I8) check_extremes(isa);
            const Part bits = part_of(logits, F32);
            std::printf("%s %llx\n", trial, static_cast<unsigned long long>(call("fd_checksum", &bits, 1, 1)));
        }
}
