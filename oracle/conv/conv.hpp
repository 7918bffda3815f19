// The convolution's oracle, on checked arguments.
#pragma once

#include "oracle/scalar/target.hpp"
#include "support/problems/conv.hpp"

namespace lastbit::oracle {

void evaluate_conv(const ConvProblem& problem, const Target& out, int precision,
                   const Context& context);

}  // namespace lastbit::oracle
