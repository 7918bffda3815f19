// The convolution's twin: HF eager on a Hopper GPU, rounding for rounding.
#pragma once

#include "support/problems/conv.hpp"

namespace lastbit::cpu {

void causal_conv1d(const ConvProblem& problem, const Context& context);

}  // namespace lastbit::cpu
