// The triangular inverse's twin.
#pragma once

#include "kernels/arith/orders.hpp"
#include "lastbit/simulate.hpp"
#include "support/index.hpp"

namespace lastbit::cpu {

/// `order` serves the method `solve`.
struct InversePlan {
  simulate::Inverse method = simulate::Inverse::solve;
  arith::SolveOrder order = arith::SolveOrder::blocked;
  simulate::Format format = simulate::Format::float32;
};

void tri_inverse(const View& l, const View& out, Index count, const InversePlan& plan,
                 const Context& context);

/// FLA's inverse, for n up to 64.
void solve_tril(const View& l, const View& out, Index count, const Context& context);

}  // namespace lastbit::cpu
