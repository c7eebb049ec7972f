// The machine's limits, measured with none of Foredraft's code: bench/kernels.py builds this with -march=native.
#include <omp.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstring>

#ifndef WIDTH
#define WIDTH 16
#endif
using Floats = float __attribute__((vector_size(WIDTH)));
using Words = uint64_t __attribute__((vector_size(WIDTH)));

static char* memory;
static int64_t size;

extern "C" void allocate(int64_t bytes) {
    size = bytes;
    memory = static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
#ifdef MADV_HUGEPAGE
    madvise(memory, size, MADV_HUGEPAGE);
#endif
    std::memset(memory, 1, size);
}

// Bytes a second, when each thread reads `streams` places in turn and prefetches `ahead` bytes on.
extern "C" double read_speed(int threads, int streams, int ahead) {
    const int64_t length = size / threads / streams / 256 * 256;
    const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
        const char* mine = memory + omp_get_thread_num() * streams * length;
        Words sum = {};
        for (int64_t at = 0; at < length; at += 128)
            for (int stream = 0; stream < streams; stream++) {
                const char* lines = mine + stream * length + at;
                if (ahead) __builtin_prefetch(lines + ahead), __builtin_prefetch(lines + ahead + 64);
                for (int i = 0; i < 128; i += WIDTH) sum ^= *reinterpret_cast<const Words*>(lines + i);
            }
        const Words kept = sum;
        asm volatile("" : : "m"(kept));  // or the compiler would drop the work
    }
    return double(length) * streams * threads / (omp_get_wtime() - start);
}

// Multiply-adds a second, with nothing but registers in the loop.
extern "C" double fma_speed(int threads) {
    constexpr int CHAINS = 12;
    constexpr int64_t TURNS = 10'000'000;
    volatile float seed = 1e-9f;
    const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads)
    {
        Floats sums[CHAINS];
        const Floats factor = seed - Floats{} + 0.5f, term = seed - Floats{};
        for (int i = 0; i < CHAINS; i++) sums[i] = term * float(i);
        for (int64_t turn = 0; turn < TURNS; turn++) {
#pragma GCC unroll 12
            for (int i = 0; i < CHAINS; i++) sums[i] = sums[i] * factor + term;
        }
        Floats total = {};
        for (int i = 0; i < CHAINS; i++) total += sums[i];
        asm volatile("" : : "m"(total));
    }
    return double(TURNS) * CHAINS * (WIDTH / 4) * threads / (omp_get_wtime() - start);
}
