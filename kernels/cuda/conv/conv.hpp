// The convolution's launcher. It queues work on the context's stream and returns.
#pragma once

#include "support/problems/conv.hpp"

namespace lastbit::cuda {

void causal_conv1d(const ConvProblem& problem, const Context& context);

}  // namespace lastbit::cuda
