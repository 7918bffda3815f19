// l2norm as HF's models with a gate for each channel spell it. They divide by the root, where those
// with one gate for each head multiply by `cuda_rsqrt`.
#pragma once

#include "kernels/arith/plan.hpp"

namespace lastbit::arith {

LASTBIT_HD float l2norm_divisor(float sum_of_squares) {
  const float sum = add_rn(sum_of_squares, l2norm_epsilon);
  return LASTBIT_DEVICE_OR_HOST(__fsqrt_rn(sum), std::sqrt(sum));
}

}  // namespace lastbit::arith
