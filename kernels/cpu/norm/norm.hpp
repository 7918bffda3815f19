// The norms' twins.
#pragma once

#include "kernels/arith/norm_step.hpp"

namespace lastbit::cpu {

void gated_rms_norm(const GatedNormProblem& problem, const arith::NormPlan& plan,
                    const Context& context);

/// `plans` are those of q and of k.
void norm_rope(const NormRopeProblem& problem, const std::array<arith::NormPlan, 2>& plans,
               const Context& context);

}  // namespace lastbit::cpu
