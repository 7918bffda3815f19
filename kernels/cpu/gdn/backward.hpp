// The twin of autograd's way back through HF's chunked rule.
#pragma once

#include "kernels/arith/plan.hpp"
#include "lastbit/simulate.hpp"
#include "support/problems/gdn_backward.hpp"

namespace lastbit::cpu {

void chunked_gdn_backward(const GdnBackwardProblem& problem, const arith::GdnPlan& plan,
                          const Context& context,
                          simulate::Format operands = simulate::Format::float32);

}  // namespace lastbit::cpu
