// The one interface between the library and its kernels, which are compiled once an instruction set.
//
// It is plain data. A kernel unit must not instantiate anything from the standard library that
// other units share: the linker keeps one copy, and could pick the one with AVX-512 in it.
#pragma once

#include <cstddef>
#include <cstdint>

constexpr int BLOCK = 32;     // inputs a block; matrices and activations are padded to it with zeros
constexpr int PAGE = 32;      // slots in a page of the KV cache
constexpr int SEGMENT = 256;  // positions that attention sums on their own
constexpr int FEW_ROWS = 16;  // up to here each thread prepares its own copy of a product's input

static constexpr int64_t round_up(int64_t size, int64_t unit) { return (size + unit - 1) / unit * unit; }

// Rows of activations are an odd number of cache lines apart, so they don't crowd one cache set.
static constexpr int64_t stride_of(int64_t size) { return round_up(size, BLOCK) + 16; }

// How a block of a panel is stored. C is the panel's columns: two vectors.
enum Format : int32_t {
    F32,   // [32][C] floats
    F16,   // [32][C] halves
    BF16,  // [16][C] lanes: an even input in the low half, the next one in the high half
    I8,    // [C] half scales, then [8][C] lanes of four inputs, each plus 128
    I4,    // [C] half scales, then [4][C] lanes of eight inputs, each plus 8; the first four in low nibbles
    BF16_DOT,  // as BF16, but multiplied a pair at a time, by inputs that are rounded to bf16 too
};

static constexpr int64_t block_bytes(Format format, int columns) {
    return columns * (format == F32 ? 128 : format == I8 ? 34 : format == I4 ? 18 : 64);
}

// A weight matrix in panels of output columns. A vector's lanes are columns, so every output is
// one sum over the inputs in order, whatever is computed beside it: that is row invariance.
struct Matrix {
    uint8_t* data;  // [panels][blocks]
    float* bias;    // in the panels' order of columns, or null
    Format format;
    int inputs, outputs, panels;
    int64_t panel_bytes;
    bool gated;  // a panel is one vector of gate columns and the matching one of up columns
};

enum Role { QKV, OUTPUT, GATE_UP, DOWN, ROLES };

struct Layer {
    Matrix matrices[ROLES];
    float *attention_norm, *mlp_norm, *query_norm, *key_norm;  // the last two may be null
    int window;                                                // 0 for none
    bool skipped;
};

struct Shape {
    int vocab, hidden, intermediate, layers, heads, kv_heads, head_dim, rotary, context;
    float norm_eps, rope_scale;
};

static constexpr int64_t qkv_stride(const Shape& s) { return stride_of((s.heads + 2 * s.kv_heads) * s.head_dim); }
static constexpr int64_t partial_floats(const Shape& s) { return stride_of(s.head_dim); }  // see Attention

// A page holds, for each layer and key-value head, keys [head_dim][PAGE] and values [PAGE][padded head_dim].
// These count its numbers, which are floats or halves.
static constexpr int64_t head_numbers(const Shape& s) { return PAGE * (s.head_dim + round_up(s.head_dim, BLOCK)); }
static constexpr int64_t keys_at(const Shape& s, int layer, int head) {
    return (int64_t(layer) * s.kv_heads + head) * head_numbers(s);
}
static constexpr int64_t values_at(const Shape& s, int layer, int head) {
    return keys_at(s, layer, head) + PAGE * s.head_dim;
}

struct Weights {
    Shape shape;
    Matrix embedding, head;
    Layer* layers;
    float *final_norm, *inv_freq;
};

// A token in a pass. It sees position p in slot p below `trunk`, and in branch[p - trunk] from there on.
struct Row {
    int token, slot, position, trunk;
    const int* branch;
    void* const* pages;
};

// Queries of one sequence that share a key-value head, numbered row * group + member.
struct QueryTile {
    int first, count;
};

// A block of a row's inputs, for the integer formats.
struct RoundedBlock {
    int8_t levels[BLOCK];
    float scale;
    int32_t excess;  // what the offset of the weights' levels adds to a dot product with these
};

// The input of a product, as floats and in the form that its format rounds them to.
struct Input {
    float* values;  // [rows][stride]
    void* rounded;  // bf16 [rows][stride], or RoundedBlock [tiles][blocks][the tile's rows]
    int64_t stride;
};

struct alignas(64) Counter {
    int value;
};

struct Pass {
    const Row* rows;
    const int* output_rows;
    const QueryTile* tiles;
    int row_count, output_count, tile_count, segments, threads;
    bool halves;                         // what the cache holds
    bool shares_heads;                   // whether a tile's segments may go to different threads
    float* partials;                     // see Attention: for each head and tile if so, else for each thread
    float* rotations;                    // [rows][rotary]: cosines, then sines
    float *residual, *qkv, *mixed, *gated;  // [rows][stride_of(their size)]
    Input* inputs;                       // one for each thread if there are few rows, else one
    float* scratch;                      // [threads][scratch_floats]
    int64_t scratch_floats, score_stride;
    Counter* counters;                   // zeros: [stage][threads]
    float *logits, *hidden;              // [outputs][their size]; hidden may be null
    const int64_t* taps;                 // the layers whose inputs go to `states`
    int tap_count;
    float* states;                       // [rows][taps][hidden]
    float** moments;                     // null, or for each matrix the sums of its inputs and of their squares
};

static constexpr int64_t stages_of(const Shape& s) { return int64_t(s.layers) * (ROLES + 1) + 2; }

struct Isa {
    const char* name;
    int lanes, tile_rows;
    bool bf16_dots;  // whether it runs BF16_DOT
    void (*forward)(const Weights&, const Pass&);
    // out [rows][outputs] = input times an integer matrix. `counters` has two zeros a thread.
    void (*apply)(const Matrix&, const Input&, int rows, float* out, Counter* counters, int threads);
    // The weights of one output of a matrix that isn't gated.
    void (*unpack)(const Matrix&, int output, float* weights);
    // `means` and `variances` describe each input; with them `to` needs a bias, which is corrected.
    void (*quantise)(const Matrix& from, const Matrix& to, const float* means, const float* variances, int threads);
    uint64_t (*checksum)(const uint8_t* data, int64_t size);
};

extern const Isa ISA_PORTABLE, ISA_AVX2, ISA_AVXVNNI, ISA_AVX512, ISA_AVX512VNNI, ISA_AVX512BF16, ISA_NEON, ISA_NEONDOT,
    ISA_NEONBF16;
