// One step of a draft head in one call; `CellWeights` in Python says what it computes.
// After a pass has emptied the CPU's caches, the interpreter would take longer than the arithmetic.
#pragma once

#include "linear.h"
#include "model.h"

class Cell {
  public:
    struct Matrices {
        std::shared_ptr<Linear> mix, middle, gate_up, down, output;
    };
    struct Step {
        const float* state;
        bool own_state;       // the state is from an earlier step, and not from the target
        const float* middle;  // may be null
        std::vector<int64_t> text;
        int64_t answer_start, copy, kind;
        float sharpness;
    };

    // The arguments are those of CellOptions.
    Cell(Matrices matrices, std::vector<int64_t> tokens, std::vector<float> vectors, float gain, float foreign_bias);
    // Writes the next state, and up to `most` tokens with their chances, best first. Returns how many.
    int step(const Model& model, const Step& given, float* next, int64_t state_count, int64_t* best, float* chances, int most) const;

  private:
    enum { STATE_MEAN, STATE_SCALE, TOKEN_MEAN, TOKEN_SCALE, MIDDLE_MEAN, MIDDLE_GAIN, CENTRE, OFFSETS };
    struct Scores {
        std::vector<float> values;     // of its own tokens, then of `foreign`, then one for all others
        std::vector<int64_t> foreign;  // the tokens of the text that are scored, and are not its own
    };

    const float* vector(int which) const { return vectors.data() + int64_t(which) * hidden; }
    // Where a token is in `tokens`, or -1.
    int column(int64_t token) const { return uint64_t(token) < columns.size() ? columns[token] : -1; }
    std::vector<float> advance(const Model& model, const Step& given) const;
    Scores score(const Model& model, const Step& given, const std::vector<float>& outputs) const;
    std::vector<float> foreign_scores(const Model& model, const std::vector<int64_t>& foreign, const float* state) const;

    const Matrices matrices;
    const std::vector<int64_t> tokens;
    const std::vector<float> vectors;
    const float gain, foreign_bias;
    const int hidden;
    int64_t kinds;
    std::vector<int> columns;  // by token
};
