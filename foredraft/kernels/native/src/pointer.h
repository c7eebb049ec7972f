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

// Each distinct token of a text that is not empty, but for those whose strength is not a finite number.
std::vector<Pointed> point(const std::vector<int64_t>& text, int64_t answer_start, const float* weights);
