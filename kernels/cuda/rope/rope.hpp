// RoPE's launcher. It queues work on the context's stream and returns.
#pragma once

#include "support/problems/rope.hpp"

namespace lastbit::cuda {

void rope(const RopeProblem& problem, const Context& context);

}  // namespace lastbit::cuda
