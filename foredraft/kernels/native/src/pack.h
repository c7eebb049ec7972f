// Lays a checkpoint's matrices out in panels.
#pragma once

#include "isa.h"
#include "memory.h"

// Rows [rows][inputs] of a matrix as a checkpoint holds them. I8 and I4 stand for GGUF's Q8_0 and Q4_0, whose
// blocks of 32 are a half scale, then 32 signed bytes, or 16 bytes of inputs k (low) and k + 16, each plus 8.
struct Part {
    const uint8_t* data;
    int64_t bytes, format;
};

// An empty matrix with room for its weights.
Matrix allocate_matrix(Arena& arena, int lanes, Format format, int inputs, int outputs, bool gated, bool biased);

// Packs `parts`, stacked by rows, in the smallest format that holds them exactly. A gated matrix has
// all its gate rows, then all its up rows. `bias` is null, or has a float for each row.
Matrix pack_matrix(Arena& arena, int lanes, const std::vector<Part>& parts, const float* bias, int inputs, int outputs,
                   bool gated, int threads);
