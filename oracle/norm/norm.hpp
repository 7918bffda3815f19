// The norms' oracles, on checked arguments.
#pragma once

#include "oracle/scalar/target.hpp"
#include "support/problems/norm.hpp"

namespace lastbit::oracle {

void evaluate_gated_norm(const GatedNormProblem& problem, double eps, const Target& out,
                         int precision, const Context& context);

/// `errors` have the axes of the problem's outputs.
void evaluate_norm_rope(const NormRopeProblem& problem, const NormRopeOptions& options,
                        const std::array<View, 2>& errors, int precision, const Context& context);

}  // namespace lastbit::oracle
