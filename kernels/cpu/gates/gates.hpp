// The gates' twin.
#pragma once

#include "support/problems/gates.hpp"

namespace lastbit::cpu {

void gdn_gates(const GatesProblem& problem, const Context& context);

}  // namespace lastbit::cpu
