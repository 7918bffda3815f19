// RoPE's oracle, on a checked problem.
#pragma once

#include "oracle/scalar/target.hpp"
#include "support/problems/rope.hpp"

namespace lastbit::oracle {

/// `errors` holds the error arrays of q and k, with their axes in the problem's order.
void evaluate_rope(const RopeProblem& problem, const std::array<View, 2>& errors, int precision,
                   const Context& context);

}  // namespace lastbit::oracle
