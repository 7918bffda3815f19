// The gated delta rule's twins: HF eager on a Hopper GPU, rounding for rounding.
#pragma once

#include "kernels/arith/plan.hpp"
#include "lastbit/simulate.hpp"
#include "support/problems/gdn.hpp"

namespace lastbit::cpu {

void chunked_gdn(const GdnProblem& problem, const arith::GdnPlan& plan,
                 const simulate::Precisions& precisions, const simulate::Stages& stages,
                 const Context& context);

void recurrent_gdn(const GdnProblem& problem, const arith::GdnPlan& plan, simulate::Format state,
                   const Context& context);

}  // namespace lastbit::cpu
