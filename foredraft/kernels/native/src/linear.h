// A lone int8 matrix, for drafters with small networks of their own.
#pragma once

#include <mutex>

#include "pack.h"

class Linear {
  public:
    // `weight` has `inputs` columns. If `gated`, its gate rows come first, then as many up rows.
    Linear(const Isa& isa, const Part& weight, int inputs, int outputs, bool gated, int threads);
    // Each buffer is a whole number of rows, with no padding.
    void apply(const float* in, int64_t in_count, float* out, int64_t out_count);
    int outputs() const { return matrix.outputs; }

  private:
    const Isa& isa;
    const int threads;
    std::mutex mutex;
    Arena arena;
    Matrix matrix;
    Scratch values, rounded;
};
