// The scalar steps of the profile fla-0.6-hopper, which its twins and kernels share. docs/fla.md
// has the whole recipe.
#pragma once

#include "kernels/arith/approximate.hpp"
#include "kernels/arith/formats.hpp"
#include "kernels/arith/plan.hpp"
#include "support/problems/gdn.hpp"

namespace lastbit::arith::fla {

inline constexpr int chunk = 64;
inline constexpr float log2e = 0x1.715476p0F;

/// What Triton makes of one call. It compiles anew for the arguments' dtypes and for each flag.
struct Plan {
  float scale = 1;
  /// With a 16-bit beta, k beta is rounded to 16 bits before it is decayed, and a TF32 product of
  /// depth 16 adds its even terms first and then its odd ones, not its first and second half.
  bool narrow_beta = true;
  /// The recurrent rule sums a column of the state in this many chains. Chain r takes the rows r,
  /// r + chains, and so on.
  int chains = 8;
  /// In the last column of every four, the chains of S^T k take their first two terms in the other
  /// order. ptxas fuses them so in one form of the recurrent rule.
  bool swaps_fourth_column = false;

  static constexpr Plan of(const GdnProblem& problem, float scale) {
    const bool has_state = problem.in.initial_state.given();
    return {
        .scale = scale,
        .narrow_beta = problem.in.beta.dtype != DType::float32,
        .chains = has_state ? 8 : 2,
        .swaps_fourth_column = has_state && !problem.out.final_state.given() && !problem.l2norm};
  }
};

/// The sum of a(i) b(i) for i below `count`, as one thread takes it. The compiler rounds the second
/// product, or the first if they are `swapped`, and fuses all the others.
template <class A, class B>
LASTBIT_HD auto chain(int count, const A& a, const B& b, bool swapped = false) {
  auto sum =
      swapped ? fma_rn(a(1), b(1), mul_rn(a(0), b(0))) : fma_rn(a(0), b(0), mul_rn(a(1), b(1)));
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
  for (int i = 2; i < count; ++i) sum = fma_rn(a(i), b(i), sum);
  return sum;
}

/// How many neighbours' squares a thread chains in the chunked rule's l2norm. In the recurrent
/// rule's, a row is shared out over one warp.
inline constexpr int chunked_norm_run = 8;

/// What the l2norm multiplies a row by.
LASTBIT_HD float norm_factor(float sum_of_squares) {
  return rcp_approx(sqrt_approx(add_rn(sum_of_squares, l2norm_epsilon)));
}

/// exp(g) in the recurrent rule. A subnormal result is the square of a normal one.
LASTBIT_HD float token_decay(float g) {
  const float x = mul_rn(g, log2e);
  const float y = ex2_approx(x < -126 ? mul_rn(x, 0.5F) : x);
  return x < -126 ? mul_rn(y, y) : y;
}

/// Rounds to TF32, with ties away from zero. A NaN stays one in the difference from this.
LASTBIT_HD float tf32_high(float x) { return from_bits((bits_of(x) + 0x1000U) & ~0x1FFFU); }

}  // namespace lastbit::arith::fla
