// CUDA 13's expf, step for step. The device runs these same steps, so that the bits do not depend
// on which nvcc built the library.
#pragma once

#include "kernels/arith/fp32.hpp"
#include "kernels/arith/sfu.hpp"

namespace lastbit::arith {

/// exp(x) = 2^f 2^j, with an integer j near x log2(e) and the hardware's 2^f for the rest.
LASTBIT_HD float cuda_exp(float x) {
  constexpr float log2e_over_252 = 0x1.77313ap-8F;
  constexpr float log2e_high = 0x1.715476p0F;
  constexpr float log2e_low = 0x1.4ae0cp-26F;

  // j + 126 = floor(252 place), where `place` maps the range of normal results onto [0, 1].
  const float place = fma_rn(x, log2e_over_252, 0.5F);
#ifdef __CUDA_ARCH__
  const float shifted = __fmaf_rd(__saturatef(place), 252.0F, 0x1.8p23F + 1);
  const float j = sub_rn(shifted, 0x1.8p23F + 127);
  const float two_to_j = from_bits(bits_of(shifted) << 23);
#else
  // Saturating the bits has no branch, so it vectorises. A NaN comes back through f.
  const auto place_bits = static_cast<std::int32_t>(bits_of(place));
  const double saturated = from_bits(std::min(std::max(place_bits, 0), 0x3F800000));
  const std::int32_t biased = static_cast<std::int32_t>(252 * saturated) + 1;
  const float j = sub_rn(static_cast<float>(biased), 127);
  const float two_to_j = from_bits(static_cast<std::uint32_t>(biased) << 23);
#endif
  const float f = fma_rn(x, log2e_low, fma_rn(x, log2e_high, -j));
#ifdef __CUDA_ARCH__
  float two_to_f = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(two_to_f) : "f"(f));
#else
  const float two_to_f = sfu::ex2(f);
#endif
  return mul_rn(two_to_f, two_to_j);
}

}  // namespace lastbit::arith
