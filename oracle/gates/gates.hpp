// The gates' oracle, on checked arguments.
#pragma once

#include "oracle/scalar/target.hpp"
#include "support/problems/gates.hpp"

namespace lastbit::oracle {

void evaluate_gates(const GatesProblem& problem, const Target& g, const Target& beta, int precision,
                    const Context& context);

}  // namespace lastbit::oracle
