// The twin of RoPE from positions.
#pragma once

#include "kernels/arith/positions_step.hpp"

namespace lastbit::cpu {

void rope_positions(const arith::PositionsJob& job, const Context& context);

}  // namespace lastbit::cpu
