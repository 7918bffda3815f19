// torch's activation functions, as its CUDA kernels compute them in FP32.
#pragma once

#include "kernels/arith/exp.hpp"
#include "kernels/arith/log.hpp"

namespace lastbit::arith {

LASTBIT_HD float sigmoid(float x) { return div_rn(1.0F, add_rn(1.0F, cuda_exp(-x))); }

LASTBIT_HD float silu(float x) { return div_rn(x, add_rn(1.0F, cuda_exp(-x))); }

/// Above this, softplus is taken to be its argument.
inline constexpr float softplus_threshold = 20;

LASTBIT_HD float softplus(float x) { return x > softplus_threshold ? x : cuda_log1p(cuda_exp(x)); }

/// Softplus spelled as log(1 + exp(x)), which is 0 from about x = -17 down.
LASTBIT_HD float softplus_by_log(float x) {
  return x > softplus_threshold ? x : cuda_log(add_rn(1.0F, cuda_exp(x)));
}

}  // namespace lastbit::arith
