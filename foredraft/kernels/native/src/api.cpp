// The C interface that api.h declares: it looks up ids, takes locks, and turns exceptions into error codes.
#include "api.h"

#include <algorithm>
#include <atomic>
#include <cstdio>

#include "cell.h"
#include "isas.h"
#include "low_bit.h"

namespace {

thread_local char last_error[512];  // not a string: MinGW frees a thread's variables before it runs their destructors

// The objects that callers hold ids of. It is never destroyed, since other threads may use it while the process exits.
struct Registry {
    struct Entry {
        const std::type_info* type;
        std::shared_ptr<void> object;
    };
    std::mutex mutex;
    std::unordered_map<int64_t, Entry> entries;
    int64_t next_id = 1;
};
Registry& registry = *new Registry;

template <class T> int64_t new_id(std::shared_ptr<T> object) {
    const std::lock_guard lock(registry.mutex);
    registry.entries[registry.next_id] = {&typeid(T), std::move(object)};
    return registry.next_id++;
}

template <class T> std::shared_ptr<T> find(int64_t id) {
    const std::lock_guard lock(registry.mutex);
    const auto found = registry.entries.find(id);
    require(found != registry.entries.end() && *found->second.type == typeid(T), "the model is freed");
    return std::static_pointer_cast<T>(found->second.object);
}

template <class Call> int64_t guarded(Call call) {
    const ForkGuard guard;
    try {
        if constexpr (std::is_void_v<decltype(call())>)
            return call(), 0;
        else
            return call();
    } catch (const std::bad_alloc&) {
        return FD_NO_MEMORY;
    } catch (const std::exception& error) {
        std::snprintf(last_error, sizeof last_error, "%s", error.what());
        return FD_REFUSED;
    }
}

template <class Call> int64_t with_model(int64_t id, Call call) {
    return guarded([&] {
        const std::shared_ptr<Model> model = find<Model>(id);
        const std::lock_guard lock(model->shared->mutex);
        return call(*model);
    });
}

template <class Call> int64_t with_cache(int64_t model, int64_t cache, Call call) {
    return with_model(model, [&](Model& m) { return call(m.caches(), m.caches().at(cache)); });
}

template <class T> const T& given(const T* pointer) {
    require(pointer, "an argument is missing");
    return *pointer;
}

const Isa& isa_at(int64_t index) {
    require(fd_isa(index), "this CPU lacks that instruction set");
    return *isas()[index];
}

}  // namespace

int64_t fd_version() { return FD_VERSION; }

const char* fd_error() { return last_error; }

const char* fd_isa(int64_t index) { return 0 <= index && index < int64_t(isas().size()) ? isas()[index]->name : nullptr; }

const char* fd_format(int64_t index) {
    const Buffer<const Format> formats = ISA_PORTABLE.formats;  // the one instruction set that has them all
    return 0 <= index && index < formats.count ? formats.data[index].name : nullptr;
}

int64_t fd_borrow_threads(void* parallel, void* thread_number, void* thread_count) {
    return guarded([&] {
        require(parallel && thread_number && thread_count, "an argument is missing");
        borrow_threads({reinterpret_cast<decltype(OpenMp::parallel)>(parallel), reinterpret_cast<int (*)()>(thread_number),
                        reinterpret_cast<int (*)()>(thread_count)});
    });
}

int64_t fd_free(int64_t id) {
    return guarded([&] {
        std::unique_lock lock(registry.mutex);
        const auto entry = registry.entries.extract(id);
        lock.unlock();  // before the object's memory is given back, which can take a while
    });
}

int64_t fd_checksum(const Part* parts, int64_t count, int64_t threads) {
    return guarded([&] {
        constexpr int64_t PIECE = 1 << 20;
        std::vector<Buffer<const uint8_t>> pieces;
        for (const Part& part : list_of<Part>({parts, count}))
            for (int64_t at = 0; part.bytes.data && at < part.bytes.count; at += PIECE)
                pieces.push_back({part.bytes.data + at, std::min(PIECE, part.bytes.count - at)});
        const Isa& isa = *isas().back();
        std::atomic<uint64_t> sum{0};
        in_parallel(bounded(threads, 1, 1024), [&](Team& team) {
            team.divide(int(pieces.size()), 1, [&](int i, int) { sum += isa.checksum(pieces[i].data, pieces[i].count) * (2 * i + 1); });
        });
        return int64_t((sum ^ sum << 32) >> 1);
    });
}

int64_t fd_create(const ModelOptions* options) {
    return guarded([&] { return new_id(std::make_shared<Model>(isa_at(given(options).isa), given(options))); });
}

int64_t fd_add_matrix(int64_t model, int64_t layer, const MatrixSource* source) {
    return with_model(model, [&](Model& m) { return m.add_matrix(layer, given(source)); });
}

int64_t fd_add_vector(int64_t model, const float* values, int64_t count) {
    return with_model(model, [&](Model& m) { return m.add_vector({values, count}); });
}

int64_t fd_add_rope(int64_t model, int64_t frequencies, int64_t long_frequencies, float scale) {
    return with_model(model, [&](Model& m) { return m.add_rope(frequencies, long_frequencies, scale); });
}

int64_t fd_add_cache_layer(int64_t model, int64_t kv_heads, int64_t head_dim, int64_t window) {
    return with_model(model, [&](Model& m) { return m.add_cache_layer(kv_heads, head_dim, window); });
}

int64_t fd_add_recurrent_layer(int64_t model, int64_t state_floats, int64_t record_floats, int64_t width) {
    return with_model(model, [&](Model& m) { return m.add_recurrent_layer(state_floats, record_floats, width); });
}

int64_t fd_add_block(int64_t model, int64_t layer, const char* kind, const void* settings, int64_t bytes) {
    return with_model(model, [&](Model& m) { m.add_block(layer, kind, settings, bytes); });
}

int64_t fd_finish(int64_t model, const Ends* ends) {
    return with_model(model, [&](Model& m) { m.finish(given(ends)); });
}

const char* fd_matrix_format(int64_t model, int64_t matrix) {
    const char* name = nullptr;
    with_model(model, [&](Model& m) { name = m.format_of(matrix); });
    return name;
}

int64_t fd_weight_bytes(int64_t model) {
    return with_model(model, [&](Model& m) { return m.weight_bytes(); });
}

int64_t fd_weight_memory(int64_t model, int64_t shared_too, Part* parts, int64_t capacity) {
    return with_model(model, [&](Model& m) {
        const std::vector<Part> all = m.weight_memory(shared_too);
        require(parts || capacity <= 0, "an argument is missing");
        std::copy_n(all.begin(), std::min<int64_t>(capacity, all.size()), parts);
        return int64_t(all.size());
    });
}

int64_t fd_forward(int64_t model, const PassRequest* request) {
    return with_model(model, [&](Model& m) { m.forward(m.caches(), given(request)); });
}

int64_t fd_token_vectors(int64_t model, int64_t head, const int64_t* tokens, int64_t count, float* out, int64_t out_count) {
    return with_model(model, [&](Model& m) { m.token_vectors(head, list_of<int64_t>({tokens, count}), out, out_count); });
}

int64_t fd_open(int64_t model) {
    return with_model(model, [&](Model& m) { return m.caches().open(); });
}

int64_t fd_close(int64_t model, int64_t cache) {
    return with_model(model, [&](Model& m) { m.caches().close(cache); });
}

int64_t fd_fork_length(int64_t model, int64_t id, int64_t length) {
    return with_cache(model, id, [&](CachePool& pool, Cache& cache) { return pool.fork_length(cache, length); });
}

int64_t fd_fork(int64_t model, int64_t cache, int64_t length) {
    return with_model(model, [&](Model& m) { return m.caches().fork(cache, length); });
}

int64_t fd_crop(int64_t model, int64_t id, int64_t length) {
    return with_cache(model, id, [&](CachePool& pool, Cache& cache) { pool.crop(cache, length); });
}

int64_t fd_keep(int64_t model, int64_t id, const int64_t* path, int64_t count) {
    return with_cache(model, id, [&](CachePool& pool, Cache& cache) { pool.keep(cache, list_of<int64_t>({path, count}).data(), count); });
}

int64_t fd_checkpoint(int64_t model, int64_t id) {
    return with_cache(model, id, [&](CachePool& pool, Cache& cache) { pool.save_checkpoint(cache, false); });
}

int64_t fd_transfer(int64_t model, int64_t id, const CacheContents* contents, int64_t write) {
    return with_model(model, [&](Model& m) {
        bounded(given(contents).length, 0, m.context(), "the keys are past the model's context");
        m.caches().transfer(m.caches().at(id), *contents, write);
    });
}

int64_t fd_read_layer(int64_t model, int64_t id, int64_t cache_layer, int64_t first, float* out, int64_t out_count) {
    return with_cache(model, id, [&](CachePool& pool, Cache& cache) { pool.read_layer(cache, cache_layer, first, {out, out_count}); });
}

int64_t fd_cache_sizes(int64_t model, int64_t id, CacheSizes* sizes) {
    return with_cache(model, id, [&](CachePool& pool, Cache& cache) {
        require(sizes, "an argument is missing");
        *sizes = pool.sizes_of(cache);
    });
}

int64_t fd_most_cache_bytes(int64_t model, int64_t length) {
    return with_model(model, [&](Model& m) { return m.caches().most_bytes(bounded(length, 0, INT32_MAX)); });
}

int64_t fd_pages_in_use(int64_t model) {
    return with_model(model, [&](Model& m) { return m.caches().pages_in_use(); });
}

int64_t fd_start_copy(int64_t model, const CopyOptions* options) {
    return with_model(model, [&](Model&) { return new_id(std::make_shared<CopyJob>(find<Model>(model), given(options))); });
}

int64_t fd_continue_copy(int64_t id) {
    return guarded([&] {
        const std::shared_ptr<CopyJob> job = find<CopyJob>(id);
        const std::lock_guard lock(job->source->shared->mutex);
        const std::shared_ptr<Model> copy = job->advance();
        return copy ? new_id(copy) : 0;
    });
}

int64_t fd_create_linear(int64_t isa, int64_t threads, const MatrixSource* source) {
    return guarded([&] { return new_id(std::make_shared<Linear>(isa_at(isa), given(source), bounded(threads, 1, 1024))); });
}

int64_t fd_apply(int64_t linear, const float* in, int64_t in_count, float* out, int64_t out_count) {
    return guarded([&] { find<Linear>(linear)->apply(in, in_count, out, out_count); });
}

int64_t fd_create_cell(const CellOptions* options) {
    return guarded([&] {
        const CellOptions& o = given(options);
        const Cell::Matrices matrices = {find<Linear>(o.mix), find<Linear>(o.middle), find<Linear>(o.gate_up),
                                         find<Linear>(o.down), find<Linear>(o.output)};
        return new_id(std::make_shared<Cell>(matrices, list_of(o.tokens), list_of(o.vectors), o.gain, o.foreign_bias));
    });
}

int64_t fd_step(int64_t cell, int64_t model, int64_t own_state, int64_t answer_start, int64_t copy, int64_t kind, float sharpness,
                const int64_t* text, int64_t text_count, const float* middle, const float* state, float* next,
                int64_t state_count, int64_t* best, float* chances, int64_t most) {
    return with_model(model, [&](Model& m) {
        const int size = bounded(text_count, 1, 1 << 16, "the text has from 1 to 65536 tokens");
        const Cell::Step step = {state, own_state != 0, middle, list_of<int64_t>({text, size}), answer_start, copy, kind, sharpness};
        return find<Cell>(cell)->step(m, step, next, state_count, best, chances, bounded(most, 1, 1024, "it names from 1 to 1024 tokens"));
    });
}
