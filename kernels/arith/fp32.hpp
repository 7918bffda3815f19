// FP32 steps that round once, to nearest even, on the host and on the device. All arithmetic in the
// twins and kernels goes through them, so no compiler decides what is fused.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#ifdef __CUDACC__
#define LASTBIT_HD __host__ __device__ __forceinline__
#else
#define LASTBIT_HD inline
#endif

// Picks between the device's intrinsic and the host's expression, which the build keeps from being
// contracted with -ffp-contract=off.
#ifdef __CUDA_ARCH__
#define LASTBIT_DEVICE_OR_HOST(device, host) (device)
#else
#define LASTBIT_DEVICE_OR_HOST(device, host) (host)
#endif

namespace lastbit::arith {

LASTBIT_HD float add_rn(float a, float b) { return LASTBIT_DEVICE_OR_HOST(__fadd_rn(a, b), a + b); }
LASTBIT_HD float sub_rn(float a, float b) { return LASTBIT_DEVICE_OR_HOST(__fsub_rn(a, b), a - b); }
LASTBIT_HD float mul_rn(float a, float b) {
  return LASTBIT_DEVICE_OR_HOST(__fmul_rn(a, b), (a * b));
}
LASTBIT_HD float div_rn(float a, float b) { return LASTBIT_DEVICE_OR_HOST(__fdiv_rn(a, b), a / b); }
/// Do not negate a result that may be zero: GCC negates the operands instead, which gives a zero of
/// the other sign.
LASTBIT_HD float fma_rn(float a, float b, float c) {
  return LASTBIT_DEVICE_OR_HOST(__fmaf_rn(a, b, c), std::fma(a, b, c));
}

LASTBIT_HD std::uint32_t bits_of(float x) {
  return LASTBIT_DEVICE_OR_HOST(__float_as_uint(x), std::bit_cast<std::uint32_t>(x));
}
LASTBIT_HD float from_bits(std::uint32_t bits) {
  return LASTBIT_DEVICE_OR_HOST(__uint_as_float(bits), std::bit_cast<float>(bits));
}

inline constexpr std::uint32_t sign_bit = 0x80000000U;
inline constexpr std::uint32_t infinity_bits = 0x7F800000U;

/// No NaN's sign or payload is promised anywhere: any NaN stands for any other.
LASTBIT_HD float quiet_nan() { return from_bits(0x7FC00000U); }
LASTBIT_HD bool is_nan(float x) { return (bits_of(x) & ~sign_bit) > infinity_bits; }
LASTBIT_HD bool is_negative_zero(float x) { return bits_of(x) == sign_bit; }

}  // namespace lastbit::arith
