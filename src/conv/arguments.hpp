// From the convolution's arguments to a checked problem, for the twin, the kernel and the oracle.
// Each entry point adds its own rule for the outputs' dtypes.
#pragma once

#include "src/common/checks.hpp"
#include "support/problems/conv.hpp"

namespace lastbit {

ConvProblem conv_problem(const ConvInputs& inputs, const ConvOutputs& outputs, Floats floats);

}  // namespace lastbit
