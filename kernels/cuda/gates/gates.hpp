// The gates' kernel.
#pragma once

#include "support/problems/gates.hpp"

namespace lastbit::cuda {

void gdn_gates(const GatesProblem& problem, const Context& context);

}  // namespace lastbit::cuda
