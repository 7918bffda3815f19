// The gated delta rule's oracles, on checked problems.
#pragma once

#include "lastbit/simulate.hpp"
#include "oracle/scalar/target.hpp"
#include "support/problems/gdn.hpp"

namespace lastbit::oracle {

void evaluate_gdn(const GdnProblem& problem, std::optional<double> scale,
                  const Request<GdnOutputs>& request, const Context& context);

/// `problem.out` holds the upstream gradients.
void evaluate_gdn_backward(const GdnProblem& problem, std::optional<double> scale,
                           const GdnGradients& gradients, const Request<GdnGradients>& request,
                           const Context& context);

void evaluate_gdn_stages(const GdnProblem& problem, std::optional<double> scale, Index chunk_size,
                         const simulate::Stages& stages, const Context& context);

}  // namespace lastbit::oracle
