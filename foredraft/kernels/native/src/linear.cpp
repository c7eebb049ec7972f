#include "linear.h"

#include <algorithm>

Linear::Linear(const Isa& isa, const Part& weight, int inputs, int outputs, bool gated, int threads)
    : isa(isa), threads(threads), matrix(allocate_matrix(arena, isa.lanes, I8, inputs, outputs, gated, false)) {
    Arena temporary;
    isa.quantise(pack_matrix(temporary, isa.lanes, {weight}, nullptr, inputs, outputs, gated, threads), matrix, nullptr,
                 nullptr, threads);
}

void Linear::apply(const float* in, int64_t in_count, float* out, int64_t out_count) {
    const int64_t rows = in_count / matrix.inputs, stride = stride_of(matrix.inputs);
    require(0 <= rows && rows <= 1 << 16 && in_count == rows * matrix.inputs && out_count == rows * matrix.outputs,
            "the rows have the wrong size");
    if (!rows) return;
    require(in && out, "the rows are missing");
    const std::lock_guard lock(mutex);
    const Input input = {values.sized<float>(rows * stride), rounded.sized<RoundedBlock>(rows * stride / BLOCK), stride};
    for (int64_t row = 0; row < rows; row++) std::copy_n(in + row * matrix.inputs, matrix.inputs, input.values + row * stride);
    std::vector<Counter> counters(2 * threads);
    isa.apply(matrix, input, int(rows), out, counters.data(), threads);
}
