// The steps of an RMS norm, as HF's norms take them in torch's CUDA kernels.
#pragma once

#include "kernels/arith/activations.hpp"
#include "kernels/arith/approximate.hpp"
#include "kernels/arith/orders.hpp"
#include "kernels/arith/rope_step.hpp"
#include "kernels/arith/rsqrt.hpp"
#include "support/problems/norm.hpp"

namespace lastbit::arith {

/// The arithmetic of one norm. In its functions T is x's dtype.
struct NormPlan {
  SumOrder order;         ///< of the sum of the squares, each rounded first
  float mean_factor = 1;  ///< torch's mean multiplies the sum by rows / elements
  float eps = 0;
  float weight_offset = 0;  ///< 1, or else -0, whose addition changes no weight
  bool round_normalised = false;
  bool round_weighted = false;

  /// What x is multiplied by.
  [[nodiscard]] LASTBIT_HD float factor(float sum_of_squares) const {
    return cuda_rsqrt(add_rn(mul_rn(sum_of_squares, mean_factor), eps));
  }

  template <class T>
  [[nodiscard]] LASTBIT_HD float weighted(float x, float row_factor, float weight) const {
    const float n = mul_rn(x, row_factor);
    const float y = mul_rn(add_rn(weight, weight_offset), round_normalised ? round_to<T>(n) : n);
    return round_weighted ? round_to<T>(y) : y;
  }
};

/// An output of the gated norm, short of its rounding to x's dtype.
LASTBIT_HD float apply_gate(float weighted, float gate, Activation activation) {
  // One division serves both: silu is gate / (1 + exp(-gate)), and sigmoid has 1 on top.
  const float numerator = activation == Activation::silu ? gate : 1.0F;
  return mul_rn(weighted, div_rn(numerator, add_rn(1.0F, cuda_exp(-gate))));
}

inline constexpr float largest_moderate_gate = 64;

/// `apply_gate` with no branch, for a gate that is a BF16 or an FP16 and at most
/// `largest_moderate_gate` in size. For each of those, one correction of an approximate quotient
/// gives the exact division's bits: a test tries them all.
LASTBIT_HD float apply_moderate_gate(float weighted, float gate, Activation activation) {
  const float numerator = activation == Activation::silu ? gate : 1.0F;
  const float denominator = add_rn(1.0F, cuda_exp(-gate));
  const float reciprocal = rcp_approx(denominator);
  const float quotient = mul_rn(numerator, reciprocal);
  const float excess = fma_rn(quotient, denominator, -numerator);
  return mul_rn(weighted, fma_rn(excess, -reciprocal, quotient));
}

/// A rotated lane of `norm_rope`, short of its rounding to T, from the norm's rounded results.
template <class T>
LASTBIT_HD float rotate_normed(float own, float partner, bool first, float cos, float sin) {
  return rope_lane<T, Rounding::step>(own, cos, first ? -partner : partner, sin, first);
}

}  // namespace lastbit::arith
