// The threads of a pass: how they share work and wait for each other.
#pragma once

struct Span {
    int first, end;
};

INLINE Span part_of(int64_t count, int part, int parts) {
    return {int(count * part / parts), int(count * (part + 1) / parts)};
}

class Team {
  public:
    const int me, size;

    // `counters` has `stride` zeros for the barrier, and as many for each call of `divide`.
    Team(int me, int size, Counter* counters, int stride)
        : me(me), size(size), arrivals(counters), stage(counters + stride), stride(stride) {}

    // Names the weights that come next. Memory would be idle at the barriers before them, so
    // a thread that waits there fetches the start of its share.
    void foresee(const Matrix& m) {
        const Span panels = share(m.panels, me);
        coming = m.data + panels.first * m.panel_bytes;
        coming_bytes = least((panels.end - panels.first) * m.panel_bytes, FORESEEN);
    }

    // Spins, since a stage lasts microseconds; then yields, in case the cores are oversubscribed.
    void wait() {
        if (size == 1) return;
        expected += size;
        __atomic_add_fetch(&arrivals->value, 1, __ATOMIC_ACQ_REL);
        for (int spins = 0; __atomic_load_n(&arrivals->value, __ATOMIC_ACQUIRE) < expected;) {
            if (coming_bytes >= 512) {
                UNROLL for (int line = 0; line < 512; line += 64) __builtin_prefetch(coming + line, 0, 2);
                coming += 512, coming_bytes -= 512;
                continue;
            }
            if (spins++ > 4000) sched_yield();
#if defined(__x86_64__)
            __builtin_ia32_pause();
#endif
        }
    }

    Span share(int count, int thread) const { return part_of(count, thread, size); }

    // Runs body(first, count) over `count` items, `bite` at a time. A thread goes through its own
    // share in order, which keeps its reads sequential, then helps those that are behind.
    template <class Body> INLINE void divide(int count, int bite, Body body) {
        for (int turn = 0; turn < size; turn++) {
            const int owner = (me + turn) % size;
            const Span span = share(count, owner);
            int* taken = &stage[owner].value;
            while (span.first + __atomic_load_n(taken, __ATOMIC_RELAXED) < span.end) {
                const int first = span.first + __atomic_fetch_add(taken, bite, __ATOMIC_RELAXED);
                if (first < span.end) body(first, least(bite, span.end - first));
            }
        }
        stage += stride;
    }

  private:
    static constexpr int64_t FORESEEN = 192 << 10;  // well within an L2 cache

    const uint8_t* coming = nullptr;
    int64_t coming_bytes = 0;
    Counter *arrivals, *stage;
    int stride, expected = 0;
};

// Runs body(team) on each of up to `threads` threads.
template <class Body> void as_team(int threads, Counter* counters, Body body) {
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
    body(Team(omp_get_thread_num(), omp_get_num_threads(), counters, threads));
#else
    body(Team(0, 1, counters, threads));
#endif
}
