// The C interface. Models and caches are ids, never pointers, and every buffer comes with its size.
// A call returns a result of 0 or more, REFUSED (fd_error says why) or NO_MEMORY.
#include <algorithm>
#include <cstring>
#include <string>

#include "cell.h"
#include "isas.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

constexpr int64_t REFUSED = -1, NO_MEMORY = -2;

thread_local std::string last_error;
std::mutex registry_mutex;
template <class T> std::unordered_map<int64_t, std::shared_ptr<T>> registry;
int64_t next_id = 1;

template <class T> std::shared_ptr<T> enrolled(int64_t id) {
    const std::lock_guard lock(registry_mutex);
    require(registry<T>.count(id), "the model is freed");
    return registry<T>[id];
}

template <class T> int64_t enrol(std::shared_ptr<T> object) {
    const std::lock_guard lock(registry_mutex);
    registry<T>[next_id] = std::move(object);
    return next_id++;
}

template <class Call> int64_t guarded(Call call) {
    try {
        if constexpr (std::is_void_v<decltype(call())>)
            return call(), 0;
        else
            return call();
    } catch (const std::bad_alloc&) {
        return NO_MEMORY;
    } catch (const std::exception& error) {
        last_error = error.what();
        return REFUSED;
    }
}

template <class Call> int64_t with_model(int64_t id, Call call) {
    return guarded([&] {
        const std::shared_ptr<Model> model = enrolled<Model>(id);
        const std::lock_guard lock(model->shared->mutex);
        return call(*model, model->shared->caches);
    });
}

int bounded(int64_t value, int64_t low, int64_t high, const char* message) {
    require(low <= value && value <= high, message);
    return int(value);
}

template <class T> std::vector<T> list_of(const T* items, int64_t count) {
    require(count == 0 || (count > 0 && items), "a list is missing");
    return std::vector<T>(items, items + count);
}

}  // namespace

EXPORT const char* fd_error() { return last_error.c_str(); }

EXPORT const char* fd_isa(int64_t index) {
    return 0 <= index && index < int64_t(isas().size()) ? isas()[index]->name : nullptr;
}

// `sizes` has the nine integers of a Shape, then a window for each layer.
EXPORT int64_t fd_create(int64_t isa, int64_t threads, const int64_t* sizes, int64_t count, double eps, double rope_scale) {
    return guarded([&] {
        require(fd_isa(isa), "this CPU lacks that instruction set");
        require(sizes && count >= 9 && count - 9 == sizes[3], "the shape is cut short");
        const int64_t limits[] = {1 << 24, 1 << 20, 1 << 20, 1 << 10, 1 << 10, 1 << 10, 1 << 12, sizes[6], 1 << 30};
        int n[9];
        for (int i = 0; i < 9; i++) n[i] = bounded(sizes[i], 1, limits[i], "one of its sizes is out of range");
        const Shape shape = {n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8], float(eps), float(rope_scale)};
        require(shape.heads % shape.kv_heads == 0 && shape.rotary % 2 == 0, "its heads don't divide evenly");
        return enrol(std::make_shared<Model>(*isas()[isa], shape, sizes + 9, bounded(threads, 1, 1024, "threads must be from 1 to 1024")));
    });
}

// Frees a model, a lone matrix or a cell.
EXPORT int64_t fd_free(int64_t id) {
    const std::lock_guard lock(registry_mutex);
    return registry<Model>.erase(id) + registry<Linear>.erase(id) + registry<Cell>.erase(id);
}

EXPORT int64_t fd_create_linear(int64_t isa, int64_t threads, const Part* weight, int64_t inputs, int64_t outputs,
                                int64_t gated) {
    return guarded([&] {
        require(fd_isa(isa), "this CPU lacks that instruction set");
        require(weight, "the weight is missing");
        const char* range = "one of its sizes is out of range";
        return enrol(std::make_shared<Linear>(*isas()[isa], *weight, bounded(inputs, 1, 1 << 20, range),
                                              bounded(outputs, 1, 1 << 24, range), gated, bounded(threads, 1, 1024, range)));
    });
}

EXPORT int64_t fd_apply(int64_t linear, const float* in, int64_t in_count, float* out, int64_t out_count) {
    return guarded([&] { enrolled<Linear>(linear)->apply(in, in_count, out, out_count); });
}

// The cell keeps its four matrices alive.
EXPORT int64_t fd_create_cell(int64_t mix, int64_t gate_up, int64_t down, int64_t output, const int64_t* tokens,
                              int64_t token_count, const float* vectors, int64_t count, double gain, double foreign_bias) {
    return guarded([&] {
        const auto linear = enrolled<Linear>;
        return enrol(std::make_shared<Cell>(Cell::Matrices{linear(mix), linear(gate_up), linear(down), linear(output)},
                                            list_of(tokens, token_count), list_of(vectors, count), gain, foreign_bias));
    });
}

EXPORT int64_t fd_step(int64_t cell, int64_t model, int64_t own_state, int64_t token, int64_t copy, int64_t kind,
                       double sharpness, const float* state, float* next, int64_t state_count, int64_t* best,
                       float* chances, int64_t most) {
    return with_model(model, [&](Model& m, CachePool&) {
        return enrolled<Cell>(cell)->step(m, {own_state != 0, token, copy, kind, float(sharpness)}, state, next, state_count,
                                          best, chances, bounded(most, 1, 1024, "it names from 1 to 1024 tokens"));
    });
}

// The rows of the embedding, or of the output layer, for `tokens`.
EXPORT int64_t fd_token_vectors(int64_t model, int64_t output, const int64_t* tokens, int64_t count, float* out,
                                int64_t out_count) {
    return with_model(model, [&](Model& m, CachePool&) { m.token_vectors(output, list_of(tokens, count), out, out_count); });
}

EXPORT int64_t fd_set_matrix(int64_t model, int64_t layer, int64_t role, const Part* parts, int64_t count,
                             const float* bias, int64_t bias_count, int64_t widest) {
    return with_model(model, [&](Model& m, CachePool&) {
        return m.set_matrix(layer, role, list_of(parts, count), bias, bias_count, widest);
    });
}

EXPORT int64_t fd_set_vector(int64_t model, int64_t layer, int64_t which, const float* values, int64_t count) {
    return with_model(model, [&](Model& m, CachePool&) { m.set_vector(layer, which, values, count); });
}

EXPORT int64_t fd_low_bit_copy(int64_t model, int64_t format, int64_t vocab, const int64_t* skipped, int64_t skipped_count,
                               const int64_t* sample, int64_t sample_count) {
    return with_model(model, [&](Model& m, CachePool&) {
        return enrol(m.low_bit_copy(format, vocab, list_of(skipped, skipped_count), list_of(sample, sample_count)));
    });
}

EXPORT int64_t fd_forward(int64_t model, const int64_t* words, int64_t count, float* logits, int64_t logit_count,
                          float* hidden, int64_t hidden_count, const int64_t* layers, int64_t layer_count, float* states,
                          int64_t state_count) {
    return with_model(model, [&](Model& m, CachePool&) {
        const Taps taps = {list_of(layers, layer_count), states, state_count};
        m.forward(list_of(words, count).data(), count, logits, logit_count, hidden, hidden_count, taps);
    });
}

EXPORT int64_t fd_open(int64_t model) {
    return with_model(model, [&](Model&, CachePool& pool) { return pool.open(); });
}

EXPORT int64_t fd_close(int64_t model, int64_t cache) {
    return with_model(model, [&](Model&, CachePool& pool) { pool.close(cache); });
}

EXPORT int64_t fd_fork(int64_t model, int64_t cache, int64_t length) {
    return with_model(model, [&](Model&, CachePool& pool) { return pool.fork(cache, length); });
}

EXPORT int64_t fd_crop(int64_t model, int64_t cache, int64_t length) {
    return with_model(model, [&](Model&, CachePool& pool) { pool.crop(pool.at(cache), length); });
}

EXPORT int64_t fd_keep(int64_t model, int64_t cache, const int64_t* path, int64_t count) {
    return with_model(model, [&](Model&, CachePool& pool) { pool.keep(pool.at(cache), list_of(path, count).data(), count); });
}

// Reads a cache's committed tokens or, if `write`, fills an empty one. Each side has `count` floats.
EXPORT int64_t fd_transfer(int64_t model, int64_t id, float* keys, float* values, int64_t count, int64_t write) {
    return with_model(model, [&](Model& m, CachePool& pool) {
        Cache& cache = pool.at(id);
        const int64_t per_token = int64_t(m.shape().layers) * m.shape().kv_heads * m.shape().head_dim;
        const int length = bounded(count / per_token, 0, m.shape().context, "the keys are past the model's context");
        require(count == length * per_token && (!count || (keys && values)), "the keys or values have the wrong size");
        require(write ? cache.slots() == 0 : cache.length == length, "the cache has the wrong length");
        if (write) pool.make_writable(cache, 0, length);
        cache.length = length;
        pool.transfer(cache, keys, values, write);
    });
}

EXPORT int64_t fd_use_halves(int64_t model) {
    return with_model(model, [&](Model&, CachePool& pool) { pool.use_halves(); });
}

EXPORT int64_t fd_page_bytes(int64_t model) {
    return with_model(model, [&](Model&, CachePool& pool) { return pool.page_bytes(); });
}

EXPORT int64_t fd_pages_in_use(int64_t model) {
    return with_model(model, [&](Model&, CachePool& pool) { return pool.pages_in_use(); });
}

EXPORT int64_t fd_weight_bytes(int64_t model) {
    return with_model(model, [&](Model& m, CachePool&) { return m.weight_bytes(); });
}

// A 63-bit digest of the contents of `parts`, in order.
EXPORT int64_t fd_checksum(const Part* parts, int64_t count, [[maybe_unused]] int64_t threads) {
    return guarded([&] {
        constexpr int64_t PIECE = 1 << 20;
        std::vector<Part> pieces;
        for (const Part& part : list_of(parts, count))
            for (int64_t at = 0; part.data && at < part.bytes; at += PIECE)
                pieces.push_back({part.data + at, std::min(PIECE, part.bytes - at), 0});
        uint64_t sum = 0;
#pragma omp parallel for reduction(+ : sum) schedule(dynamic) num_threads(std::clamp<int64_t>(threads, 1, 1024))
        for (size_t i = 0; i < pieces.size(); i++) sum += isas().back()->checksum(pieces[i].data, pieces[i].bytes) * (2 * i + 1);
        return int64_t((sum ^ sum << 32) >> 1);
    });
}
