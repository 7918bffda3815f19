// From RoPE's arguments to a checked problem, for the twin, the kernel and the oracles.
// Each entry point adds its own rule for the outputs' dtypes.
#pragma once

#include "src/common/checks.hpp"
#include "support/problems/rope.hpp"

namespace lastbit {

RopeProblem rope_problem(const RopeInputs& inputs, const RopeOutputs& outputs,
                         const RopeRecipe& recipe, bool backward, Floats floats);

}  // namespace lastbit
