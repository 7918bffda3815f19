// The convolution's checked arguments: what src/ hands to the oracle, the twin and the kernel.
#pragma once

#include "lastbit/conv.hpp"
#include "support/index.hpp"

namespace lastbit {

struct ConvProblem {
  ConvInputs in;
  ConvOutputs out;
};

}  // namespace lastbit
