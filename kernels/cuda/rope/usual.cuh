#pragma once

#include "kernels/cuda/common/runtime.cuh"
#include "support/problems/rope.hpp"

namespace lastbit::cuda {

/// Launches the kernel for the recipe of most models, if the problem is one for it. The operands
/// must have one dtype, and split into aligned groups of 8 lanes.
bool launch_common_rope(const Launcher& launcher, const RopeProblem& problem);

}  // namespace lastbit::cuda
