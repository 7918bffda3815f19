// The gradients of the chunked rule on the GPU. No CUDA type shows here.
#pragma once

#include "kernels/arith/plan.hpp"
#include "support/problems/gdn_backward.hpp"

namespace lastbit::cuda {

/// What a window's records may take, unless one chunk of all heads needs more.
inline constexpr Index gradient_scratch_bytes = Index{640} << 20;

void chunked_gdn_backward(const GdnBackwardProblem& problem, const arith::GdnPlan& plan,
                          const Context& context, Index scratch_bytes = gradient_scratch_bytes);

}  // namespace lastbit::cuda
