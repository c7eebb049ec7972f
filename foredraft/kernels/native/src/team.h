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

    // Spins, since a stage lasts microseconds; then yields, in case the cores are oversubscribed.
    void wait() {
        if (size == 1) return;
        expected += size;
        __atomic_add_fetch(&arrivals->value, 1, __ATOMIC_ACQ_REL);
        for (int spins = 0; __atomic_load_n(&arrivals->value, __ATOMIC_ACQUIRE) < expected; spins++) {
            if (spins > 4000) sched_yield();
#if defined(__x86_64__)
            __builtin_ia32_pause();
#endif
        }
    }

    Span share(int count, int thread) const { return part_of(count, thread, size); }

    // Runs body(first, count) over `count` items, `bite` at a time. A thread goes through its own
    // share in order, which keeps its reads sequential, then helps those that are behind. It claims
    // a quarter of what is left at once, since a claim has to wait for all its earlier writes.
    template <class Body> INLINE void divide(int count, int bite, Body body) {
        for (int turn = 0; turn < size; turn++) {
            const int owner = (me + turn) % size;
            const Span span = share(count, owner);
            int* taken = &stage[owner].value;
            for (int left; (left = span.end - span.first - __atomic_load_n(taken, __ATOMIC_RELAXED)) > 0;) {
                const int claim = most(left / 4 / bite, 1) * bite;
                int first = span.first + __atomic_fetch_add(taken, claim, __ATOMIC_RELAXED);
                for (const int end = least(first + claim, span.end); first < end; first += bite) body(first, least(bite, end - first));
            }
        }
        stage += stride;
    }

  private:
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
