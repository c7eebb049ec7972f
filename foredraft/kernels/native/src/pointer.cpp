#include "pointer.h"

#include <algorithm>
#include <cmath>

namespace {

enum Feature { ALWAYS, MATCHED, LAST_BUT_ONE = 7, LAST_BUT_TWO, IN_ANSWER, RECENCY, COMMON, NEARBY };
static_assert(NEARBY + 1 == POINTER_FEATURES);

constexpr int LENGTHS[] = {1, 2, 3, 4, 6, 12}, LONGEST = 12, RECENT = 16, NEAR_PLACES = 12;
constexpr float FADING = 0.8f;

// The distinct tokens of a text, numbered in the order of their first places.
struct Distinct {
    std::vector<int64_t> tokens;
    std::vector<int> counts;  // by number
    std::vector<int> slots;   // by place: the number of its token

    explicit Distinct(const std::vector<int64_t>& text) {
        size_t size = 2;
        while (size < 2 * text.size()) size *= 2;
        std::vector<int> table(size, -1);  // an open hash table
        for (int64_t token : text) {
            size_t at = (uint64_t(token) * 0x9E3779B97F4A7C15 >> 40) & (size - 1);
            while (table[at] >= 0 && tokens[table[at]] != token) at = (at + 1) & (size - 1);
            if (table[at] < 0) table[at] = int(tokens.size()), tokens.push_back(token), counts.push_back(0);
            counts[table[at]]++;
            slots.push_back(table[at]);
        }
    }
};

// Running sums of how much each place echoes the text's latest tokens. Entry i covers the places before i.
std::vector<float> echo_sums(const Distinct& text) {
    const int size = int(text.slots.size());
    std::vector<float> echoes(text.tokens.size()), sums(size + 1);
    float weight = 1;
    for (int back = 0; back < std::min(RECENT, size); back++, weight *= FADING) {
        const int slot = text.slots[size - 1 - back];
        echoes[slot] += weight / float(text.counts[slot]);
    }
    for (int place = 0; place < size; place++) sums[place + 1] = sums[place] + (place < size - RECENT ? echoes[text.slots[place]] : 0);
    return sums;
}

}  // namespace

std::vector<Pointed> point(const std::vector<int64_t>& text, int64_t answer_start, const float* weights) {
    const Distinct distinct(text);
    const std::vector<float> echoes = echo_sums(distinct);
    const int size = int(text.size()), last = size - 1;
    float by_length[LONGEST + 1] = {};
    for (int rank = 0; rank < LAST_BUT_ONE - MATCHED; rank++)
        for (int length = LENGTHS[rank]; length <= LONGEST; length++) by_length[length] += weights[MATCHED + rank];

    std::vector<float> scores(size);
    float top = -INFINITY;
    for (int place = 0; place < size; place++) {
        // Whether the token `back` from the last one stands as far from the one before this place.
        const auto same = [&](int back) { return back < place && text[last - back] == text[place - 1 - back]; };
        int length = 0;
        while (length < LONGEST && same(length)) length++;
        const float before = echoes[place] - echoes[std::max(place - NEAR_PLACES, 0)];
        const float after = echoes[std::min(place + 1 + NEAR_PLACES, size)] - echoes[place + 1];
        scores[place] = by_length[length] + weights[LAST_BUT_ONE] * same(1) + weights[LAST_BUT_TWO] * same(2) +
                        weights[IN_ANSWER] * (place >= answer_start) + weights[RECENCY] * 2 / float(2 + last - place) +
                        weights[NEARBY] * (before + after);
        top = std::max(top, scores[place]);
    }

    std::vector<float> sums(distinct.tokens.size());
    for (int place = 0; place < size; place++) sums[distinct.slots[place]] += std::exp(scores[place] - top);
    std::vector<Pointed> found;
    for (size_t slot = 0; slot < sums.size(); slot++) {
        const float common = weights[COMMON] * std::log(float(distinct.counts[slot])) / 2;
        const float strength = std::log(sums[slot]) + top + weights[ALWAYS] + common;
        if (std::isfinite(strength)) found.push_back({distinct.tokens[slot], strength});
    }
    return found;
}
