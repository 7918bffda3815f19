// The twins of the profile fla-0.6-hopper. They take BF16 or FP16, and K = V = 64 or 128.
#pragma once

#include "kernels/arith/fla_steps.hpp"

namespace lastbit::cpu::fla {

void chunked_gdn(const GdnProblem& problem, const arith::fla::Plan& plan, const Context& context);

void recurrent_gdn(const GdnProblem& problem, const arith::fla::Plan& plan, const Context& context);

}  // namespace lastbit::cpu::fla
