// The fast path of a matrix product, for each instruction set that has fused multiply-adds.
#pragma once

#include "kernels/cpu/common/matrix.hpp"

namespace lastbit::cpu {

/// c = a b for the leading columns, each element being an `arith::dot_chain`. Returns how many
/// columns it has done.
int multiply_in_tiles(const Block& a, const Block& b, const Block& c);

}  // namespace lastbit::cpu
