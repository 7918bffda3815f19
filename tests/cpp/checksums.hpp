// Checksums of an FP32 function over ranges of its 2^32 inputs. The GPU's are taken from CUDA's own
// functions, and the CPU's from the models of them.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/arith/approximate.hpp"
#include "kernels/arith/exp.hpp"
#include "kernels/arith/log.hpp"
#include "kernels/arith/rsqrt.hpp"
#include "kernels/arith/sincos.hpp"

namespace lastbit::test {

inline constexpr std::array function_names{
    "expf", "rsqrtf", "sinf", "cosf", "logf", "log1pf", "ex2.approx", "sqrt.approx", "rcp.approx"};

/// The recording takes every 257th input, in ranges of 2^26 inputs.
inline constexpr std::uint32_t recorded_step = 257;
inline constexpr int recorded_range_bits = 26;

LASTBIT_HD float model(int function, float x) {
  switch (function) {
    case 0: return arith::cuda_exp(x);
    case 1: return arith::cuda_rsqrt(x);
    case 2: return arith::cuda_sin(x);
    case 3: return arith::cuda_cos(x);
    case 4: return arith::cuda_log(x);
    case 5: return arith::cuda_log1p(x);
    // On the GPU these are CUDA's own: one instruction each.
    case 6: return arith::ex2_approx(x);
    case 7: return arith::sqrt_approx(x);
    default: return arith::rcp_approx(x);
  }
}

LASTBIT_HD std::uint32_t canonical_bits(float y) {
  return arith::bits_of(arith::is_nan(y) ? arith::quiet_nan() : y);
}

/// Terms are added modulo 2^64, in any order.
LASTBIT_HD std::uint64_t checksum_term(std::uint32_t input, float y) {
  const std::uint64_t mixed =
      (std::uint64_t{input} << 32 | canonical_bits(y)) * 0x9E3779B97F4A7C15U;
  return (mixed ^ (mixed >> 29)) * 0xBF58476D1CE4E5B9U;
}

inline std::uint64_t model_checksum(int function, std::uint64_t range, int range_bits,
                                    std::uint32_t step) {
  std::uint64_t sum = 0;
  for (std::uint64_t i = range << range_bits; i < (range + 1) << range_bits; i += step) {
    const auto input = static_cast<std::uint32_t>(i);
    sum += checksum_term(input, model(function, arith::from_bits(input)));
  }
  return sum;
}

}  // namespace lastbit::test
