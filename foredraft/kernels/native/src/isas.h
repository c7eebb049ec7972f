// Finds out which kernels this CPU can run.
#pragma once

#include <vector>

#include "isa.h"

// What this CPU and its operating system can run, the best last.
const std::vector<const Isa*>& isas();
