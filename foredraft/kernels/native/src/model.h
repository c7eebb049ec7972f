// A model: its packed weights, its caches and the working memory of its passes.
#pragma once

#include <mutex>

#include "cache.h"
#include "pack.h"

// Beyond a layer's four Roles, what `set_matrix` can be given.
enum { EMBEDDING = ROLES, HEAD };
enum Vector { ATTENTION_NORM, MLP_NORM, QUERY_NORM, KEY_NORM, FINAL_NORM, INV_FREQ };

// Where a pass copies what enters some layers, for all its rows.
struct Taps {
    std::vector<int64_t> layers;
    float* states = nullptr;  // [rows][layers][hidden]
    int64_t count = 0;
};

class Model {
  public:
    Model(const Isa& isa, const Shape& shape, const int64_t* windows, int threads);

    // Until a HEAD is set, the embedding is the head too. Weights that are wider than `widest`, if that is
    // I8 or I4, are rounded to it; BF16 asks for BF16_DOT. Returns the format that they are kept in.
    Format set_matrix(int64_t layer, int64_t role, const std::vector<Part>& parts, const float* bias, int64_t bias_count,
                      int64_t widest);
    void set_vector(int64_t layer, int64_t which, const float* values, int64_t count);
    // See Plan for `words`. The two outputs come with the number of floats that they have room for.
    // A pass that gathers `moments` gives no logits.
    void forward(const int64_t* words, int64_t count, float* logits, int64_t logit_count, float* hidden,
                 int64_t hidden_count, const Taps& taps = {}, float** moments = nullptr);
    void token_vectors(bool output, const std::vector<int64_t>& tokens, float* out, int64_t count) const;
    // A copy in I8 or I4 that shares the caches and the embedding. If there is a `sample` of text,
    // the rounding is fitted to the activations that it causes.
    std::shared_ptr<Model> low_bit_copy(int64_t format, int64_t vocab, const std::vector<int64_t>& skipped,
                                        const std::vector<int64_t>& sample);

    const Shape& shape() const { return weights.shape; }
    // The bytes that a pass reads.
    int64_t weight_bytes() const;

    struct Shared {
        explicit Shared(const Shape& shape) : caches(shape) {}
        std::mutex mutex;  // held for every call on a model or its copies
        CachePool caches;
        Arena embedding;
    };
    std::shared_ptr<Shared> shared;

  private:
    Layer& layer_at(int64_t index);
    void require_complete() const;
    float* copy_of(const float* values, int64_t count);
    std::vector<std::vector<float>> moments_of(const std::vector<int64_t>& sample);

    const Isa& isa;
    const int threads;
    Weights weights = {};
    std::vector<Layer> layers;
    Arena arena;
    Scratch rotations, residual, qkv, mixed, gated, values, rounded, scratch, partials;
};
