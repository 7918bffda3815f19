// From the norms' arguments to checked problems, for the twins, the kernels and the oracles.
#pragma once

#include "src/common/checks.hpp"
#include "support/problems/norm.hpp"

namespace lastbit {

GatedNormProblem gated_norm_problem(const GatedNormInputs& inputs, const View& out,
                                    const GatedNormOptions& options, Floats floats);

NormRopeProblem norm_rope_problem(const NormRopeInputs& inputs, const RopeOutputs& outputs,
                                  const NormRopeOptions& options, Floats floats);

}  // namespace lastbit
