// From the convolution's arguments to a checked problem, for the twin, the kernel and the oracle.
// Each entry point adds its own rule for the outputs' dtypes.
#pragma once

#include "src/common/checks.hpp"
#include "support/problems/conv.hpp"

namespace lastbit {

ConvProblem conv_problem(const ConvInputs& inputs, const ConvOutputs& outputs, Floats floats);

/// torch's own kernel starts each sum from the bias. cuDNN, which gets wide FP16 calls, does not.
inline bool adds_bias_last(const ConvInputs& in) {
  return in.bias.given() && in.weight.dtype == DType::float16 && in.x.shape[1] >= 32;
}

}  // namespace lastbit
