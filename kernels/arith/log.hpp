// CUDA 13's logf and log1pf, step for step. Both write their argument as 2^e (1 + f) with a small
// f, and return e log(2) plus a polynomial in f.
#pragma once

#include <array>

#include "kernels/arith/fp32.hpp"

namespace lastbit::arith {

/// The e that takes a normal x into [lowest, 2 lowest), in the place of a float's exponent field.
LASTBIT_HD std::uint32_t exponent_above(float x, float lowest) {
  return (bits_of(x) - bits_of(lowest)) & 0xFF800000U;
}

LASTBIT_HD float exponent_value(std::uint32_t field) {
  return static_cast<float>(static_cast<std::int32_t>(field) >> 23);
}

/// e log(2) + f - f^2 / 2 + f^3 p(f), where p has the `coefficients`, the highest first.
LASTBIT_HD float log_series(float e, float f, const std::array<float, 8>& coefficients) {
  constexpr float log_of_2 = 0x1.62e43p-1F;
  float p = coefficients[0];
  for (int i = 1; i < 8; ++i) p = fma_rn(p, f, coefficients[i]);
  return fma_rn(e, log_of_2, fma_rn(mul_rn(f, fma_rn(p, f, -0.5F)), f, f));
}

LASTBIT_HD float cuda_log(float x) {
  if (x == 0) return from_bits(sign_bit | infinity_bits);
  if (bits_of(x) >= infinity_bits) return x > 0 ? x : quiet_nan();
  const bool subnormal = x < 0x1p-126F;
  const float normal = subnormal ? mul_rn(x, 0x1p23F) : x;
  const std::uint32_t e = exponent_above(normal, 0x1.555556p-1F);
  const float f = sub_rn(from_bits(bits_of(normal) - e), 1.0F);
  return log_series(sub_rn(exponent_value(e), subnormal ? 23.0F : 0.0F), f,
                    {-0x1.0aa04ep-3F, 0x1.2073ecp-3F, -0x1.f19b98p-4F, 0x1.1e52aap-3F,
                     -0x1.55b172p-3F, 0x1.99da16p-3F, -0x1.fffe44p-3F, 0x1.5554fp-2F});
}

/// 1 + x, for x >= -1, rounded toward zero.
LASTBIT_HD float one_plus_toward_zero(float x) {
#ifdef __CUDA_ARCH__
  return __fadd_rz(x, 1.0F);
#else
  // The larger operand leaves the sum exactly, and so shows which way the sum was rounded.
  const float sum = add_rn(x, 1.0F);
  const bool rounded_up = x > 1 ? sub_rn(sum, x) > 1 : sub_rn(sum, 1.0F) > x;
  return from_bits(bits_of(sum) - (rounded_up ? 1 : 0));
#endif
}

LASTBIT_HD float cuda_log1p(float x) {
  if (x == 0 || bits_of(x) == infinity_bits) return x;
  if (!(x > -1)) return x == -1 ? from_bits(sign_bit | infinity_bits) : quiet_nan();
  // f = (2^-e - 1) + 2^-e x keeps the low bits of x, which 1 + x loses.
  const std::uint32_t e = exponent_above(one_plus_toward_zero(x), 0.75F);
  const float f =
      add_rn(fma_rn(0.25F, from_bits(bits_of(4.0F) - e), -1.0F), from_bits(bits_of(x) - e));
  return log_series(exponent_value(e), f,
                    {-0x1.737efp-5F, 0x1.b00024p-4F, -0x1.0ef1cp-3F, 0x1.28c8eap-3F,
                     -0x1.54d1bap-3F, 0x1.995f3cp-3F, -0x1.000084p-2F, 0x1.5555ccp-2F});
}

}  // namespace lastbit::arith
