#include "pack.h"

#include <algorithm>
#include <cstring>

#include "half.h"

namespace {

struct SourceRow {
    const uint8_t* data;
    Format format;

    template <class T> T at(int64_t index) const {
        T value;
        std::memcpy(&value, data + index * sizeof value, sizeof value);
        return value;
    }

    bool in_blocks() const { return format == I8 || format == I4; }
    const uint8_t* block(int index) const { return data + index * block_bytes(format, 1); }
    uint16_t scale(int index) const { return uint16_t(block(index)[0] | block(index)[1] << 8); }

    int level(int index, int k) const {
        const uint8_t* levels = block(index) + 2;
        return format == I8 ? int8_t(levels[k]) : (levels[k % 16] >> k / 16 * 4 & 15) - 8;
    }

    float value(int k) const {
        if (in_blocks()) return float_of_half(scale(k / BLOCK)) * float(level(k / BLOCK, k % BLOCK));
        if (format == F32) return at<float>(k);
        return format == F16 ? float_of_half(at<uint16_t>(k)) : float_of_bits(uint32_t(at<uint16_t>(k)) << 16);
    }

    bool fits_bf16(int inputs) const {
        uint32_t low = format != F32 && format != BF16;
        if (format == F32)
            for (int k = 0; k < inputs; k++) low |= at<uint32_t>(k) & 0xffff;
        return !low;
    }
};

// Moves one block's scale and levels, unchanged, to their column of a panel's block.
void pack_block(const SourceRow& row, int index, uint8_t* block, Format format, int columns, int column) {
    const uint16_t scale = row.scale(index);
    std::memcpy(block + 2 * column, &scale, 2);
    uint8_t levels[BLOCK];
    for (int k = 0; k < BLOCK; k++) levels[k] = uint8_t(row.level(index, k) + (format == I8 ? 128 : 8));
    uint8_t* lane = block + 2 * columns + 4 * column;
    for (int k = 0; k < BLOCK; k += format == I8 ? 4 : 8, lane += 4 * columns)
        for (int i = 0; i < 4; i++) lane[i] = format == I8 ? levels[k + i] : levels[k + i] | levels[k + 4 + i] << 4;
}

// Writes a row's inputs [first, end) as one column of a panel of `columns`.
void pack_column(const SourceRow& row, uint8_t* panel, Format format, int columns, int column, int first, int end) {
    if (format == I8 || format == I4) {
        for (int index = first / BLOCK; index < end / BLOCK; index++)
            pack_block(row, index, panel + index * block_bytes(format, columns), format, columns, column);
        return;
    }
    if (format == F32) {
        for (int k = first; k < end; k++) reinterpret_cast<float*>(panel)[int64_t(k) * columns + column] = row.value(k);
        return;
    }
    uint16_t* halves = reinterpret_cast<uint16_t*>(panel);
    if (format == F16) {
        for (int k = first; k < end; k++) halves[int64_t(k) * columns + column] = row.at<uint16_t>(k);
        return;
    }
    if (row.format == BF16)
        for (; first + 2 <= end; first += 2) std::memcpy(halves + (int64_t(first / 2) * columns + column) * 2, row.data + 2 * first, 4);
    const int step = row.format == F32 ? 2 : 1;  // a float's high half is its bf16
    for (int k = first; k < end; k++)
        halves[(int64_t(k / 2) * columns + column) * 2 + k % 2] = row.at<uint16_t>(int64_t(k + 1) * step - 1);
}

}  // namespace

Matrix allocate_matrix(Arena& arena, int lanes, Format format, int inputs, int outputs, bool gated, bool biased) {
    const int columns = 2 * lanes, per_panel = gated ? lanes : columns;
    const int panels = int(round_up(outputs, per_panel) / per_panel);
    const int64_t panel_bytes = round_up(inputs, BLOCK) / BLOCK * block_bytes(format, columns);
    float* bias = biased ? arena.take<float>(int64_t(panels) * columns) : nullptr;
    return {arena.take<uint8_t>(panels * panel_bytes), bias, format, inputs, outputs, panels, panel_bytes, gated};
}

Matrix pack_matrix(Arena& arena, int lanes, const std::vector<Part>& parts, const float* bias, int inputs, int outputs,
                   bool gated, [[maybe_unused]] int threads) {
    const size_t wanted = size_t(outputs) * (gated ? 2 : 1);
    std::vector<SourceRow> rows;
    for (const Part& part : parts) {
        require(part.data && F32 <= part.format && part.format <= I4, "a weight has an unknown format");
        require(part.format < I8 || inputs % BLOCK == 0, "its rows are not whole blocks");
        const int64_t row_bytes = inputs * block_bytes(Format(part.format), 1) / BLOCK;
        require(part.bytes >= 0 && part.bytes % row_bytes == 0 && rows.size() + part.bytes / row_bytes <= wanted,
                "its size doesn't match the config");
        for (int64_t at = 0; at < part.bytes; at += row_bytes) rows.push_back({part.data + at, Format(part.format)});
    }
    require(rows.size() == wanted, "its size doesn't match the config");
    const auto all = [&](auto holds) { return std::all_of(rows.begin(), rows.end(), holds); };
    const Format format = all([](const SourceRow& row) { return row.format == I4; })         ? I4
                          : all([](const SourceRow& row) { return row.in_blocks(); })        ? I8
                          : all([](const SourceRow& row) { return row.format == F16; })      ? F16
                          : all([&](const SourceRow& row) { return row.fits_bf16(inputs); }) ? BF16
                                                                                             : F32;
    const Matrix m = allocate_matrix(arena, lanes, format, inputs, outputs, gated, bias);
    const int columns = 2 * lanes, stretch = 128;  // inputs at a time, so that the scattered writes stay in L1
#pragma omp parallel for num_threads(threads)
    for (int panel = 0; panel < m.panels; panel++)
        for (int first = 0; first < inputs; first += stretch)
            for (int column = 0; column < columns; column++) {
                const int output = gated ? panel * lanes + column % lanes : panel * columns + column;
                if (output >= outputs) continue;
                const int row = gated && column >= lanes ? outputs + output : output;
                pack_column(rows[row], m.data + panel * m.panel_bytes, format, columns, column, first,
                            std::min(first + stretch, inputs));
                if (bias) m.bias[panel * columns + column] = bias[row];
            }
    return m;
}
