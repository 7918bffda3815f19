// The triangular inverse's oracles, on checked arguments.
#pragma once

#include "lastbit/tri_inverse.hpp"
#include "oracle/scalar/target.hpp"

namespace lastbit::oracle {

/// Without `b`, the inverse.
void evaluate_solve(const View& l, const View& b, Index count, const Target& out, int precision,
                    const Context& context);

void evaluate_condition(const View& l, const Target& out, int precision, const Context& context);

}  // namespace lastbit::oracle
