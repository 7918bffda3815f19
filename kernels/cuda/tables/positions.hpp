// The kernel of RoPE from positions.
#pragma once

#include "kernels/arith/positions_step.hpp"

namespace lastbit::cuda {

void rope_positions(const arith::PositionsJob& job, const Context& context);

}  // namespace lastbit::cuda
