// The pointer of a draft head, for one step. `candidates/head/pointer.py` explains it, and lists the features.
#pragma once

#include <cstdint>
#include <vector>

constexpr int POINTER_FEATURES = 13;
constexpr int POINTER_SHORTLIST = 12;

struct Pointed {
    int64_t token;
    float strength;  // the log of the sum of exp(weights . features) over the token's places
};

// Each distinct token of `text`, which must not be empty. A token whose strength is not finite is left out.
std::vector<Pointed> point(const std::vector<int64_t>& text, int64_t answer_start, const float* weights);
