// The launchers of the profile fla-0.6-hopper. They take BF16 or FP16, and K = V = 64 or 128. This
// folder is compiled for sm_90a alone, so they need a Hopper GPU.
#pragma once

#include "kernels/arith/fla_steps.hpp"

namespace lastbit::cuda::fla {

void chunked_gdn(const GdnProblem& problem, const arith::fla::Plan& plan, const Context& context);

void recurrent_gdn(const GdnProblem& problem, const arith::fla::Plan& plan, const Context& context);

}  // namespace lastbit::cuda::fla
