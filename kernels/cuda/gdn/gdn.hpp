// The gated delta rule's launchers. Each queues work on the context's stream and returns.
#pragma once

#include "kernels/arith/plan.hpp"
#include "support/problems/gdn.hpp"

namespace lastbit::cuda {

void chunked_gdn(const GdnProblem& problem, const arith::GdnPlan& plan, const Context& context);

void recurrent_gdn(const GdnProblem& given, const arith::GdnPlan& plan, const Context& context);

}  // namespace lastbit::cuda
