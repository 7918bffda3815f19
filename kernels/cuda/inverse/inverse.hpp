// The triangular inverse's launchers. Each queues work on the context's stream and returns.
#pragma once

#include "kernels/arith/plan.hpp"
#include "lastbit/tri_inverse.hpp"
#include "support/index.hpp"

namespace lastbit::cuda {

void invert_by_substitution(const View& l, const View& out, Index count, arith::SolveOrder order,
                            const Context& context);

void invert_by_doubling(const View& l, const View& out, Index count, const Context& context);

/// FLA's inverse, for n up to 64.
void solve_tril(const View& l, const View& out, Index count, const Context& context);

}  // namespace lastbit::cuda
