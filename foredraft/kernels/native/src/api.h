// The C interface. `abi.py` declares the same for Python, and a test compares the two.
//
// Objects are named by ids, never by pointers, and every buffer comes with its length. A function returns
// a result of 0 or more, FD_REFUSED (fd_error says why) or FD_NO_MEMORY.
#pragma once

#include <cstdint>

constexpr int64_t FD_VERSION = 8;  // raise it with any change to this file
constexpr int64_t FD_REFUSED = -1, FD_NO_MEMORY = -2;
constexpr int64_t NONE = -1;  // in place of the number of a layer, a matrix, a vector or a RoPE
// In place of a matrix's layer: low-bit copies share this matrix with the model, and don't round it.
constexpr int64_t SHARED = -3;

// `count` items in the caller's memory.
template <class T> struct Buffer {
    T* data;
    int64_t count;
};

struct ModelOptions {
    int64_t isa, threads;  // `isa` is an index of fd_isa
    int64_t vocab, hidden, layers, context;
};

// Whole rows of a matrix, as a checkpoint stores them. `format` is the NAME of a struct in formats/.
struct Part {
    Buffer<const uint8_t> bytes;
    const char* format;
    // For the formats of formats/grids.h: [entries][levels], each numbering one of the format's sizes from the smallest up.
    Buffer<const uint8_t> grid = {};
};

struct MatrixSource {
    Buffer<const Part> parts;  // stacked by rows
    Buffer<const float> bias;  // empty, or a number for each row
    int64_t inputs, outputs;
    int64_t gated;         // if so, there are `outputs` gate rows and then as many up rows
    const char* round_to;  // null, or the format that wider weights are rounded to
    int64_t bf16_dots;     // whether bf16 weights may use the CPU's bf16 dot products
};

// The structs from here to `Ends` name matrices, vectors, RoPEs and cache layers by the numbers that fd_add_* gave.

struct Norm {
    int64_t weight;  // NONE for no norm
    float eps;
    int64_t bias = NONE;
    int64_t centred = 0;  // whether it takes away the mean first, as a layer norm does
};

// CLAMPED_SILU is gpt-oss's: x * sigmoid(slope * x) for x up to `limit`, times 1 + the up value clamped to that limit.
// SOFT_CAP is limit * tanh(x / limit).
constexpr int64_t IDENTITY = 0, SILU = 1, GELU_TANH = 2, CLAMPED_SILU = 3, SOFT_CAP = 4;

struct Activation {
    int64_t kind = IDENTITY;
    float limit = 0, slope = 0;
};

// What surrounds a block: x = (x + scale * output_norm(block(input_norm(x)))) * final_scale.
struct Residual {
    Norm input_norm, output_norm;
    float scale, final_scale = 1;
};

struct AttentionBlock {
    Residual residual;
    int64_t qkv, output;
    int64_t cache_layer, rope;  // `rope` may be NONE
    int64_t heads, window;      // a window of 0 is the whole context
    Norm query_norm, key_norm;
    int64_t norm_across_heads;  // whether those two span all the heads, and not each head alone
    float scale;                // of the scores
    float soft_cap = 0;         // on the scaled scores, or 0
    Norm value_norm = {NONE, 0};
    int64_t sinks = NONE;       // a vector with one more score for each head
    int64_t gated = 0;          // whether `qkv` ends with a gate for each of the queries' numbers
    int64_t borrows_cache = 0;  // whether an earlier block fills the cache layer, so that `qkv` has no keys or values
};

struct ShortConvBlock {
    Residual residual;
    int64_t input, output;
    int64_t recurrent_layer;
    int64_t weights, bias;  // vectors: [width][hidden], and [hidden] or NONE
};

struct GatedDeltaBlock {
    Residual residual;
    int64_t input, output;
    int64_t recurrent_layer;
    int64_t key_heads, value_heads, key_dim, value_dim, tiled;
    int64_t conv, decay, step;  // vectors: [width][channels], and two of [value_heads]
    Norm norm;
};

struct DenseBlock {
    Residual residual;
    int64_t up, down;  // `up` may be gated
    Activation activation;
};

// See `Router` in Python.
struct Routing {
    int64_t active, sigmoid, normalise;
    int64_t preferences, expert_scales;  // vectors, or NONE
    float logit_scale, eps, scale;
};

// An expert is two matrices in a row, like a dense block's `up` and `down`.
struct ExpertsBlock {
    Residual residual;     // its input norm is only that of the routed experts
    int64_t first, count;  // the first expert's `up`, which the other experts follow
    int64_t shared;        // the shared expert's `up`, or NONE
    Activation activation;
    int64_t router;       // a SHARED matrix, with an output for each expert
    int64_t shared_gate;  // whether it has one more output, whose sigmoid weighs the shared expert
    Routing routing;
    Norm router_norm, routed_output_norm, shared_input_norm, shared_output_norm;
};

struct LayerEmbeddingBlock {
    Residual residual;
    int64_t table, first_column;  // a SHARED matrix with a row for each token, and where this layer's part of a row starts
    int64_t projection, gate, output;
    Norm projection_norm;
    Activation activation;
};

// What comes before and after the layers.
struct Ends {
    int64_t embedding, head;  // the embedding is the first matrix added, and may be the head too
    Norm final_norm;
    float embedding_scale, logit_scale;
    int64_t half_cache;  // whether keys and values are stored in 16 bits
    int64_t positions = NONE;  // a SHARED matrix whose row p is added to the embedding at position p
    float logit_cap = 0;       // a soft cap on the scaled logits, or 0
};

constexpr int64_t AFTER_LAST_LAYER = 1 << 30;  // a tap on what enters the final norm

struct PassRequest {
    Buffer<const int64_t> feeds;  // see Plan
    Buffer<float> logits;         // [outputs][vocab]
    Buffer<float> hidden;         // [outputs][hidden], or empty
    Buffer<const int64_t> taps;   // the layers whose inputs go to `states`
    Buffer<float> states;         // [rows][taps][hidden]
    Buffer<const float> inputs;   // [rows][hidden] in place of the tokens' embeddings, or empty
};

struct CacheSizes {
    int64_t filled_bytes, reserved_bytes;
    int64_t settled;  // how many tokens the recurrent layers' state has taken in
};

// A cache's committed tokens, in the caller's memory. What the cache has freed or never had is not written to.
struct CacheContents {
    int64_t length;
    Buffer<float> keys, values;  // for each cache layer, [kv_heads][length][head_dim]
    Buffer<float> state;         // of the recurrent layers, after the settled tokens; all are settled when a cache is filled
    Buffer<float> records;       // of the tokens that are not settled, and before them as many as the widest convolution spans
};

struct CopyOptions {
    const char* format;
    int64_t vocab;  // how many of the first tokens the copy scores
    Buffer<const int64_t> skipped_layers;
    Buffer<const int64_t> sample;  // tokens whose activations the rounding is fitted to; may be empty
    int64_t blank;                 // whether to leave its matrices zero, for the caller to fill through fd_weight_memory
};

// See `CellWeights` in Python. The matrices are ids from fd_create_linear. The rows of `pointer` follow those of `down`.
struct CellOptions {
    int64_t mix, middle, gate_up, down, output;
    Buffer<const int64_t> tokens;
    Buffer<const float> vectors;  // the units in the order of Cell's enum, then offsets, pointer_bias and kinds
    float gain, foreign_bias;
};

extern "C" {
#pragma GCC visibility push(default)

int64_t fd_version();
const char* fd_error();
// The instruction sets that this CPU runs, the best last; null past the end.
const char* fd_isa(int64_t index);
// The weight formats; null past the end.
const char* fd_format(int64_t index);
// From here on, work runs on the threads of a loaded OpenMP runtime. The arguments are the addresses of its
// GOMP_parallel, omp_get_thread_num and omp_get_num_threads.
int64_t fd_borrow_threads(void* parallel, void* thread_number, void* thread_count);
// Frees an object of any kind.
int64_t fd_free(int64_t id);
// A 63-bit digest of the bytes of `parts`, in order.
int64_t fd_checksum(const Part* parts, int64_t count, int64_t threads);

// A model is built by adding its parts, and its blocks in the order in which they run, and then finishing it.
int64_t fd_create(const ModelOptions* options);
int64_t fd_add_matrix(int64_t model, int64_t layer, const MatrixSource* source);
int64_t fd_add_vector(int64_t model, const float* values, int64_t count);
int64_t fd_add_rope(int64_t model, int64_t frequencies, int64_t long_frequencies, float scale);
// It keeps the last `window` tokens, or all if that is 0.
int64_t fd_add_cache_layer(int64_t model, int64_t kv_heads, int64_t head_dim, int64_t window);
// It keeps a state, and a record of each of the last `width` tokens. See History in isa.h.
int64_t fd_add_recurrent_layer(int64_t model, int64_t state_floats, int64_t record_floats, int64_t width);
// `kind` is the NAME of a class in blocks/, and `settings` is that block's struct.
int64_t fd_add_block(int64_t model, int64_t layer, const char* kind, const void* settings, int64_t bytes);
int64_t fd_finish(int64_t model, const Ends* ends);

// The format that a matrix is kept in, or null if there is no such matrix.
const char* fd_matrix_format(int64_t model, int64_t matrix);
// The bytes of the layers' and the head's weights. A pass reads them all, but for experts that no row chooses.
int64_t fd_weight_bytes(int64_t model);
// Where the model's packed matrices and their biases lie; its vectors and SHARED matrices only if `shared_too`.
// It writes at most `capacity` parts, which are valid until the model is freed, and returns how many there are.
int64_t fd_weight_memory(int64_t model, int64_t shared_too, Part* parts, int64_t capacity);
int64_t fd_forward(int64_t model, const PassRequest* request);
// The rows of the embedding, or of the head, for `tokens`.
int64_t fd_token_vectors(int64_t model, int64_t head, const int64_t* tokens, int64_t count, float* out, int64_t out_count);

int64_t fd_open(int64_t model);
int64_t fd_close(int64_t model, int64_t cache);
// How many of the first `length` tokens the next two would keep. It is fewer where the cache has forgotten too much.
int64_t fd_fork_length(int64_t model, int64_t cache, int64_t length);
int64_t fd_fork(int64_t model, int64_t cache, int64_t length);
int64_t fd_crop(int64_t model, int64_t cache, int64_t length);
int64_t fd_keep(int64_t model, int64_t cache, const int64_t* path, int64_t count);
// Saves what a later fork needs to start at the cache's present length, or a few tokens earlier.
int64_t fd_checkpoint(int64_t model, int64_t cache);
// Reads a cache's committed tokens or, if `write`, fills an empty cache.
int64_t fd_transfer(int64_t model, int64_t cache, const CacheContents* contents, int64_t write);
// Reads one cache layer's committed tokens from `first` on, as [tokens][keys, values][kv_heads][head_dim]. Those that a
// sliding window has left behind are not written.
int64_t fd_read_layer(int64_t model, int64_t cache, int64_t cache_layer, int64_t first, float* out, int64_t out_count);
int64_t fd_cache_sizes(int64_t model, int64_t cache, CacheSizes* sizes);
// The most bytes that a cache fills on its way to `length` tokens.
int64_t fd_most_cache_bytes(int64_t model, int64_t length);
int64_t fd_pages_in_use(int64_t model);

// Starts a job that makes a low-bit copy. Each step does a slice of it, and returns 0 or, at last, the new model.
int64_t fd_start_copy(int64_t model, const CopyOptions* options);
int64_t fd_continue_copy(int64_t job);

// A matrix on its own.
int64_t fd_create_linear(int64_t isa, int64_t threads, const MatrixSource* source);
int64_t fd_apply(int64_t linear, const float* in, int64_t in_count, float* out, int64_t out_count);

int64_t fd_create_cell(const CellOptions* options);
// See `CellInput` in Python. `middle` may be null.
int64_t fd_step(int64_t cell, int64_t model, int64_t own_state, int64_t answer_start, int64_t copy, int64_t kind, float sharpness,
                const int64_t* text, int64_t text_count, const float* middle, const float* state, float* next,
                int64_t state_count, int64_t* best, float* chances, int64_t most);

#pragma GCC visibility pop
}
