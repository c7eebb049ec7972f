// A mixture of experts (Shazeer et al., arXiv 1701.06538), with or without a shared expert that takes every row.
//
// The pass's rows are grouped by expert, so each expert's weights are read once. The threads share the panels of all
// the chosen experts as if those were one matrix, so they all have work even for one row, and the number of barriers
// doesn't depend on the number of experts. Each row then sums its experts' outputs in the order of its own choices.
#pragma once

#include "dense.h"
#include "router.h"

class Experts {
  public:
    using Settings = ExpertsBlock;
    static constexpr const char* NAME = "experts";

    static bool fits(const Network& network, const Settings& block, int layer) {
        if (block.count < 1 || block.count > 1 << 16 || !has(network.matrices, block.first)) return false;
        for (int64_t up = block.first; up < block.first + 2 * block.count; up += 2)
            if (!feed_forward_fits(network, up, up + 1, layer) || size_of(network, up) != size_of(network, block.first)) return false;
        const bool shared_fits = block.shared == NONE ? !block.shared_gate
                                                      : has(network.matrices, block.shared) && feed_forward_fits(network, block.shared, block.shared + 1, layer);
        const auto fits_a_row = [&](const Norm& norm) { return norm_fits(network, norm, network.hidden); };
        return shared_fits && is_flag(block.shared_gate) && residual_fits(network, block.residual) && activation_fits(block.activation) &&
               routing_fits(network, block.routing, block.count) &&
               matrix_fits(network, block.router, SHARED, network.hidden, block.count + block.shared_gate) && fits_a_row(block.router_norm) &&
               fits_a_row(block.routed_output_norm) && fits_a_row(block.shared_input_norm) && fits_a_row(block.shared_output_norm);
    }

    static bool writes_cache(const Settings&) { return false; }

    Experts(const Stream& stream, const Settings& block, Workspace& workspace)
        : stream(stream), network(stream.network), block(block), rows(stream.pass.row_count), experts(int(block.count)),
          active(int(block.routing.active)), routed_slots(rows * active), logit_stride(stride_of(experts + block.shared_gate)) {
        const int me = stream.me, threads = stream.pass.threads;
        const int size = size_of(network, block.first), shared_size = block.shared == NONE ? 0 : size_of(network, block.shared);
        logits = workspace.take<float>(rows * logit_stride);
        activations = workspace.take<float>(routed_slots * stride_of(size) + (shared_size ? rows * stride_of(shared_size) : 0));
        outputs = workspace.take<float>((routed_slots + (shared_size ? rows : 0)) * stride_of(network.hidden));
        scores = workspace.take_part<float>(logit_stride, me, threads);
        choices = workspace.take_part<Choice>(routed_slots, me, threads);
        slot_rows = workspace.take_part<int>(routed_slots, me, threads);
        next_slots = workspace.take_part<int>(experts, me, threads);
        groups = workspace.take_part<Group>(experts + 1, me, threads);
        memory = take_input_memory(workspace, rows, most(network.hidden, most(size, shared_size)), me, threads);
    }

    void run(Team& team) const {
        stream.project(team, block.router, {stream.row(0), rows, block.router_norm}, {logits, logit_stride});
        // Every thread routes all the rows. That is little work, and saves two barriers.
        for (int row = 0; row < rows; row++) {
            score_experts(block.routing, logits + row * logit_stride, experts, scores);
            choose_experts(network, block.routing, scores, experts, choices + row * active);
        }
        const int group_count = group_by_expert();
        multiply_groups(team, group_count, &Group::up);
        multiply_groups(team, group_count, &Group::down);
        team.for_share(rows, [&](int row) { sum_outputs(row); });
        team.wait();
    }

  private:
    // One of an expert's two products.
    struct Stage {
        int64_t matrix;
        Source source;
        Destination out;
    };

    // An expert, and the rows that chose it.
    struct Group {
        Stage up, down;
    };

    const Stream& stream;
    const Network& network;
    const Settings& block;
    const int rows, experts, active;
    const int routed_slots;  // a slot is one row in one expert; those of the shared expert come after these
    const int64_t logit_stride;
    float *logits, *activations, *outputs;  // a row for each of the pass's rows, each slot and each slot
    // The rest are this thread's own.
    float* scores;
    Choice* choices;  // [rows][active]
    int *slot_rows, *next_slots;
    Group* groups;
    InputMemory memory;

    static int size_of(const Network& network, int64_t up) { return network.matrices.data[up].outputs; }
    float* output_of(int slot) const { return outputs + slot * stride_of(network.hidden); }

    // Gives each choice a slot, by a counting sort, and lists the experts that have any. Returns how many do.
    int group_by_expert() const {
        for (int expert = 0; expert < experts; expert++) next_slots[expert] = 0;
        for (int i = 0; i < routed_slots; i++) next_slots[choices[i].expert]++;
        int count = 0;
        for (int expert = 0, slot = 0; expert < experts; expert++) {
            const int size = next_slots[expert];
            if (size) groups[count++] = group_of(block.first + 2 * expert, slot, {stream.row(0), size, block.residual.input_norm, slot_rows + slot});
            next_slots[expert] = slot;
            slot += size;
        }
        for (int i = 0; i < routed_slots; i++) {
            choices[i].slot = next_slots[choices[i].expert]++;
            slot_rows[choices[i].slot] = i / active;
        }
        if (block.shared != NONE) groups[count++] = group_of(block.shared, routed_slots, {stream.row(0), rows, block.shared_input_norm});
        return count;
    }

    Group group_of(int64_t up, int first_slot, const Source& source) const {
        float* between = activations + first_slot * stride_of(size_of(network, block.first));
        return {{up, source, {between, stride_of(size_of(network, up)), false, 1, block.activation}},
                {up + 1, {between, source.count}, {output_of(first_slot), stride_of(network.hidden)}}};
    }

    // Does one stage of every group. A thread takes panels in runs, and prepares a group's input when it comes to that group.
    void multiply_groups(Team& team, int group_count, Stage Group::*which) const {
        const auto matrix_of = [&](int group) -> const Matrix& { return network.matrices.data[(groups[group].*which).matrix]; };
        const int each = matrix_of(0).panels, last = group_count - 1;  // only the last, the shared expert, may differ in size
        int prepared = NONE;
        Input input = {};
        team.divide(last * each + matrix_of(last).panels, 2, [&](int first, int count) {
            for (const int end = first + count; first < end;) {
                const int group = least(first / each, last), start = group * each;
                const Stage& stage = groups[group].*which;
                const Matrix& m = matrix_of(group);
                const Span panels = {first - start, least(end - start, m.panels)};
                if (group != prepared) {
                    prefetch_start(m, panels.first);
                    input = stream.prepare_in(memory, stage.matrix, stage.source, nullptr);
                    prepared = group;
                }
                if (panels.first == 0) stream.add_moments(stage.matrix, input, stage.source.count, first_row_of(groups[group]));
                m.format->multiply_panels({m, input, stage.source.count, stage.out}, panels);
                first = start + panels.end;
            }
        });
    }

    static int first_row_of(const Group& group) { return group.up.source.picks ? group.up.source.picks[0] : 0; }

    // A tile prefetches what follows it in memory, and that is seldom the next chosen expert.
    static void prefetch_start(const Matrix& m, int panel) {
        for (int64_t at = 0; at < least<int64_t>(LOOKAHEAD, m.panel_bytes); at += 64) __builtin_prefetch(m.data + panel * m.panel_bytes + at, 0, 2);
    }

    void sum_outputs(int row) const {
        const Choice* own = choices + row * active;
        float* sum = stream.spare_row(row);
        __builtin_memset(sum, 0, 4 * network.hidden);
        for (int i = 0; i < active; i++) add_scaled(sum, output_of(own[i].slot), own[i].weight);
        apply_norm(network, block.routed_output_norm, sum);
        if (block.shared != NONE) {
            float* common = output_of(routed_slots + row);
            apply_norm(network, block.shared_output_norm, common);
            add_scaled(sum, common, block.shared_gate ? sigmoid(splat(logits[row * logit_stride + experts]))[0] : 1);
        }
        stream.add_to_row(block.residual, row, sum);
    }

    void add_scaled(float* sum, const float* output, float weight) const {
        for (int i = 0, size = network.hidden; i < size; i++) sum[i] += output[i] * weight;
    }
};
