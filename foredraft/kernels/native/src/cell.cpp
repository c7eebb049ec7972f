#include "cell.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "pointer.h"

namespace {

constexpr float NEGLIGIBLE = -14;                      // a score this far below the best adds nothing to a softmax
constexpr int POINTER_OUTPUTS = POINTER_FEATURES + 1;  // a weight for each feature, and the slope

std::vector<float> applied(Linear& linear, const std::vector<float>& in) {
    std::vector<float> out(linear.outputs());
    linear.apply(in.data(), in.size(), out.data(), out.size());
    return out;
}

// log(exp(a) + exp(b))
float log_sum(float a, float b) { return std::max(a, b) + std::log(1 + std::exp(-std::abs(a - b))); }

}  // namespace

Cell::Cell(Matrices given, std::vector<int64_t> vocabulary, std::vector<float> values, float gain, float foreign_bias)
    : matrices(std::move(given)), tokens(std::move(vocabulary)), vectors(std::move(values)), gain(gain),
      foreign_bias(foreign_bias), hidden(matrices.mix->outputs() - 2) {
    require(hidden > 0 && matrices.middle->outputs() == hidden + 2 && matrices.down->outputs() == hidden + 2 + POINTER_OUTPUTS &&
                matrices.output->outputs() == int64_t(tokens.size()),
            "the head's matrices don't fit together");
    const int64_t rest = int64_t(vectors.size()) - int64_t(OFFSETS) * hidden - int64_t(tokens.size()) - POINTER_OUTPUTS;
    kinds = rest / (hidden + 2);
    require(kinds > 0 && rest % (hidden + 2) == 0, "the head's vectors have the wrong size");
    for (size_t place = 0; place < tokens.size(); place++) {
        const size_t token = bounded(tokens[place], 0, 1 << 24, "a token id is out of range");
        if (token >= columns.size()) columns.resize(token + 1, -1);
        columns[token] = int(place);
    }
}

int Cell::step(const Model& model, const Step& given, float* next, int64_t state_count, int64_t* best, float* chances,
               int most) const {
    require(given.state && next && best && chances && state_count == hidden, "the state has the wrong size");
    require(0 <= given.kind && given.kind < kinds, "the kind of match is out of range");
    require(0 <= given.sharpness && given.sharpness <= FLT_MAX, "the sharpness must be a number of 0 or more");
    const std::vector<float> outputs = advance(model, given);
    const auto [scores, foreign] = score(model, given, outputs);
    std::copy_n(outputs.begin(), hidden, next);

    float top = -INFINITY, total = 0;
    for (float each : scores) top = std::max(top, each);
    int count = 0;
    for (size_t place = 0; place < scores.size(); place++) {
        const float gap = (scores[place] - top) * given.sharpness;
        if (!(gap > NEGLIGIBLE)) continue;
        const float weight = std::exp(gap);
        total += weight;
        if (place + 1 == scores.size() || (count == most && weight <= chances[most - 1])) continue;
        count = std::min(count + 1, most);
        int at = count - 1;
        for (; at && chances[at - 1] < weight; at--) chances[at] = chances[at - 1], best[at] = best[at - 1];
        chances[at] = weight, best[at] = place < tokens.size() ? tokens[place] : foreign[place - tokens.size()];
    }
    for (int i = 0; i < count; i++) chances[i] /= total;
    return count;
}

// The next state, the copied token's bonus, the score of all other tokens, and the pointer's outputs.
std::vector<float> Cell::advance(const Model& model, const Step& given) const {
    std::vector<float> in(3 * hidden);
    model.token_vectors(false, {given.text.back(), given.copy}, in.data() + hidden, 2 * hidden);
    for (int i = 0; i < hidden; i++) {
        in[i] = given.own_state ? given.state[i] : (given.state[i] - vector(STATE_MEAN)[i]) / vector(STATE_SCALE)[i];
        for (int at : {hidden + i, 2 * hidden + i}) in[at] = (in[at] - vector(TOKEN_MEAN)[i]) / vector(TOKEN_SCALE)[i];
    }
    std::vector<float> x = applied(*matrices.mix, in);
    if (given.middle) {
        in.resize(hidden);
        for (int i = 0; i < hidden; i++) in[i] = (given.middle[i] - vector(MIDDLE_MEAN)[i]) * vector(MIDDLE_GAIN)[i];
        const std::vector<float> more = applied(*matrices.middle, in);
        for (size_t i = 0; i < x.size(); i++) x[i] += more[i];
    }
    const float* pointer_bias = vector(OFFSETS) + tokens.size();
    const float* kind = pointer_bias + POINTER_OUTPUTS + given.kind * (hidden + 2);
    float squares = 0;
    for (size_t i = 0; i < x.size(); i++) x[i] += kind[i], squares += x[i] * x[i];
    std::vector<float> normal = x;
    const float scale = 1 / std::sqrt(squares / float(x.size()) + FLT_EPSILON);
    for (float& each : normal) each *= scale;
    const std::vector<float> more = applied(*matrices.down, applied(*matrices.gate_up, normal));
    x.insert(x.end(), pointer_bias, pointer_bias + POINTER_OUTPUTS);
    for (size_t i = 0; i < x.size(); i++) x[i] += more[i];
    return x;
}

Cell::Scores Cell::score(const Model& model, const Step& given, const std::vector<float>& outputs) const {
    const size_t size = tokens.size();
    const float bonus = outputs[hidden], other = outputs[hidden + 1], *pointer = &outputs[hidden + 2];
    Scores scores = {std::vector<float>(size), {}};
    matrices.output->apply(outputs.data(), hidden, scores.values.data(), size);
    for (size_t i = 0; i < size; i++) scores.values[i] += vector(OFFSETS)[i];

    std::vector<Pointed> scored, shortlist;  // the tokens of the text that have a score anyway, and the rest
    for (const Pointed& each : point(given.text, given.answer_start, pointer))
        (column(each.token) >= 0 || each.token == given.copy ? scored : shortlist).push_back(each);
    const auto shortlist_end = shortlist.begin() + std::min<size_t>(POINTER_SHORTLIST, shortlist.size());
    std::partial_sort(shortlist.begin(), shortlist_end, shortlist.end(), [](auto& a, auto& b) { return a.strength > b.strength; });
    shortlist.erase(shortlist_end, shortlist.end());
    for (const Pointed& each : shortlist) scores.foreign.push_back(each.token);
    if (column(given.copy) < 0) scores.foreign.push_back(given.copy);
    for (float each : foreign_scores(model, scores.foreign, outputs.data())) scores.values.push_back(each);

    const float slope = pointer[POINTER_FEATURES];
    for (size_t i = 0; i < shortlist.size(); i++) scores.values[size + i] = shortlist[i].strength + slope * scores.values[size + i];
    float& copied = column(given.copy) < 0 ? scores.values.back() : scores.values[column(given.copy)];
    const float without_bonus = copied;
    copied += bonus;
    for (const auto& [token, strength] : scored) {
        float& value = token == given.copy ? copied : scores.values[column(token)];
        value = log_sum(value, strength + slope * (token == given.copy ? without_bonus : value));
    }
    scores.values.push_back(other);
    return scores;
}

// The scores of tokens that are not its own, from their rows of the target's output layer.
std::vector<float> Cell::foreign_scores(const Model& model, const std::vector<int64_t>& foreign, const float* state) const {
    std::vector<float> rows(foreign.size() * hidden), sums(foreign.size());
    model.token_vectors(true, foreign, rows.data(), rows.size());
    for (int i = 0; i < hidden; i++) {
        const float unscaled = state[i] * vector(STATE_SCALE)[i] + vector(STATE_MEAN)[i], centre = vector(CENTRE)[i];
        for (size_t row = 0; row < sums.size(); row++) sums[row] += (rows[row * hidden + i] - centre) * unscaled;
    }
    for (float& each : sums) each = gain * each + foreign_bias;
    return sums;
}
