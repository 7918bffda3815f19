// Matrix products with the bits of Hopper's tensor core.
#pragma once

#include "kernels/cpu/common/matrix.hpp"

namespace lastbit::cpu {

/// c += a b, by one instruction for each group of a's columns, in ascending order. `operands` is
/// BF16, FP16 or TF32, and a and b must be rounded to it. (TF32 ignores any further bits.)
void add_tensor_product(Format operands, const Block& a, const Block& b, const Block& c);

}  // namespace lastbit::cpu
