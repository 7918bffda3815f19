// RoPE's twin: HF eager on a Hopper GPU, rounding for rounding.
#pragma once

#include "support/problems/rope.hpp"

namespace lastbit::cpu {

void rope(const RopeProblem& problem, const Context& context);

}  // namespace lastbit::cpu
