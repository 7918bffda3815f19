// The GPU's approximate functions that Triton uses: the instruction on the device, and its model on
// the host.
#pragma once

#include "kernels/arith/fp32.hpp"
#include "kernels/arith/sfu.hpp"

namespace lastbit::arith {

LASTBIT_HD float ex2_approx(float x) {
#ifdef __CUDA_ARCH__
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return sfu::ex2(x);
#endif
}

LASTBIT_HD float sqrt_approx(float x) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return sfu::sqrt(x);
#endif
}

/// Triton's x / d (`div.full.f32`) is x times this, for d between 2^-126 and 2^126 in size.
LASTBIT_HD float rcp_approx(float d) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(d));
  return d;
#else
  return sfu::rcp(d);
#endif
}

}  // namespace lastbit::arith
