// A CPU model of Hopper's tensor core, for BF16, FP16 and TF32 operands and an FP32 accumulator.
// One instruction (`mma.sync` or `wgmma`) adds a group of products to the accumulator:
//
//   1. Each product is exact. Its exponent is the sum of its operands' exponents.
//   2. The largest exponent among the terms that are not zero sets a grid, 25 bits below it.
//   3. Each term is cut toward zero to that grid, and the terms are added exactly.
//   4. The sum is cut toward zero to FP32. A zero is +0.
//
// The steps are those that MMA-Sim reports. tests/cuda/tensor_core.cu holds them to the hardware.
#pragma once

#include <algorithm>
#include <array>
#include <span>

#include "kernels/arith/formats.hpp"

namespace lastbit::arith::tensor_core {

/// How many products one instruction adds.
template <class T>
inline constexpr int group_size = std::is_same_v<T, TensorFloat32> ? 8 : 16;

inline constexpr int grid_bits = 25;
inline constexpr int lowest_grid_exponent = -133;
/// Low enough that a product with a zero never sets the grid.
inline constexpr int exponent_of_zero = -1000;

/// significand 2^exponent, where the significand is below 2 in size unless it is not finite.
struct Operand {
  float significand = 0;
  int exponent = exponent_of_zero;
};

/// 2^n for n up to 127, and zero below FP32's normal range.
inline float power_of_two(int n) {
  return from_bits(static_cast<std::uint32_t>(std::max(n + 127, 0)) << 23);
}

/// x, which T must hold exactly. Only TF32 may have more bits, which the hardware ignores. A
/// subnormal keeps T's smallest exponent.
template <class T>
Operand decode(float x) {
  if constexpr (std::is_same_v<T, TensorFloat32>) x = from_bits(bits_of(x) & ~0x1FFFU);
  constexpr int smallest = std::is_same_v<T, Float16> ? -14 : -126;
  const int stored = static_cast<int>((bits_of(x) & infinity_bits) >> 23) - 127;
  const int exponent = std::clamp(stored, smallest, 127);
  return {mul_rn(mul_rn(x, power_of_two(1 - exponent)), 0.5F),
          x == 0 ? exponent_of_zero : exponent};
}

/// Operands side by side, one for each of `lanes` columns of the result.
template <int lanes>
struct Operands {
  std::array<float, lanes> significands;
  std::array<int, lanes> exponents;
};

/// Step 4. Past FP32's range the result is infinite.
inline float cut_to_float(double sum) {
  const auto nearest = static_cast<float>(sum);
  const unsigned rounded_away = std::fabs(nearest) > std::fabs(sum) ? 1 : 0;
  const unsigned in_range = std::fabs(sum) < 0x1p128 ? 1 : 0;
  return add_rn(from_bits(bits_of(nearest) - (rounded_away & in_range)), 0);
}

/// One instruction, for one row: c[j] += the sum over k of a[k] b[k][j].
template <int lanes>
void add_group(std::span<const Operand> a, std::span<const Operands<lanes>> b,
               std::array<float, lanes>& c) {
  std::array<int, lanes> top;
  for (int j = 0; j < lanes; ++j) {
    top[j] = std::max(decode<float>(c[j]).exponent, lowest_grid_exponent);
  }
  for (std::size_t k = 0; k < a.size(); ++k) {
    for (int j = 0; j < lanes; ++j) top[j] = std::max(top[j], a[k].exponent + b[k].exponents[j]);
  }

  // A term in steps of the grid. One that is not finite counts as any number.
  const auto steps = [](float significand, int below_top) {
    const float scaled = mul_rn(significand, power_of_two(grid_bits - below_top));
    return static_cast<int>(from_bits(bits_of(scaled) & (std::fabs(scaled) < 0x1p28F ? ~0U : 0U)));
  };
  std::array<unsigned, lanes> products{};  // 16 of them fit 32 bits with a sign
  std::array<float, lanes> not_finite{};   // the significands' sum, finite if they all are
  for (std::size_t k = 0; k < a.size(); ++k) {
    for (int j = 0; j < lanes; ++j) {
      const float product = mul_rn(a[k].significand, b[k].significands[j]);
      products[j] += steps(product, top[j] - a[k].exponent - b[k].exponents[j]);
      not_finite[j] = add_rn(not_finite[j], product);
    }
  }

  for (int j = 0; j < lanes; ++j) {
    const Operand old = decode<float>(c[j]);
    const double total = static_cast<double>(static_cast<int>(products[j])) +
                         steps(old.significand, top[j] - old.exponent);
    const auto step = std::bit_cast<double>(std::int64_t{top[j] - grid_bits + 1023} << 52);
    const std::uint32_t special = bits_of(add_rn(not_finite[j], old.significand));
    const std::uint32_t is_special = (special & infinity_bits) == infinity_bits ? ~0U : 0U;
    c[j] = from_bits((special & is_special) | (bits_of(cut_to_float(total * step)) & ~is_special));
  }
}

}  // namespace lastbit::arith::tensor_core
