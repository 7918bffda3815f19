// The rotation of one pair, with every rounding in view.
#pragma once

#include "kernels/arith/formats.hpp"
#include "support/problems/rope.hpp"

namespace lastbit::arith {

/// x c + z s, short of the last rounding to `Out`. `first` tells which member of the pair x is.
template <class Out, Rounding rounding>
LASTBIT_HD float rope_lane(float x, float c, float z, float s, bool first) {
  if constexpr (rounding == Rounding::step) {
    return add_rn(round_to<Out>(mul_rn(x, c)), round_to<Out>(mul_rn(z, s)));
  } else if constexpr (rounding == Rounding::wide) {
    return add_rn(mul_rn(x, c), mul_rn(z, s));
  } else if constexpr (rounding == Rounding::addcmul) {
    return fma_rn(z, s, round_to<Out>(mul_rn(x, c)));
  } else if constexpr (rounding == Rounding::addcmul_cos) {
    return fma_rn(x, c, round_to<Out>(mul_rn(z, s)));
  } else if constexpr (rounding == Rounding::once) {
    // Products of floats are exact in double, and Knuth's two-sum recovers what their sum drops.
    const double a = double{x} * c;
    const double b = double{z} * s;
    const double sum = a + b;
    const double b_kept = sum - a;
    return prepare_single_rounding<Out>(sum, (a - (sum - b_kept)) + (b - b_kept));
  } else {
    // The complex product fuses the term with the real part in both of its components.
    const bool fuse_cos = rounding == Rounding::fma_cos || (rounding == Rounding::complex && first);
    return fuse_cos ? fma_rn(x, c, mul_rn(z, s)) : fma_rn(z, s, mul_rn(x, c));
  }
}

/// Calls `visit` with `rounding` as a compile-time constant.
template <class Visit>
constexpr void with_rounding(Rounding rounding, const Visit& visit) {
  using enum Rounding;
  switch (rounding) {
    case step: return visit(std::integral_constant<Rounding, step>{});
    case wide: return visit(std::integral_constant<Rounding, wide>{});
    case addcmul: return visit(std::integral_constant<Rounding, addcmul>{});
    case addcmul_cos: return visit(std::integral_constant<Rounding, addcmul_cos>{});
    case fma: return visit(std::integral_constant<Rounding, fma>{});
    case fma_cos: return visit(std::integral_constant<Rounding, fma_cos>{});
    case complex: return visit(std::integral_constant<Rounding, complex>{});
    case once: return visit(std::integral_constant<Rounding, once>{});
  }
}

/// One pair's table entries, as the pass uses them.
struct PairAngles {
  float cos_first;
  float sin_first;
  float cos_second;
  float sin_second;
};

/// What a recipe comes to in one direction. Adding -0 changes nothing, while adding +0 turns -0
/// into +0, so each choice about zeros is a constant to add.
struct RopePass {
  Rounding rounding;
  bool backward;
  bool negate_sin;
  float zero_before_cast;
  float zero_after_cast;
  float zero_for_passed;

  static constexpr RopePass of(const RopeProblem& problem) {
    const RopeRecipe& recipe = problem.recipe;
    const GradZeros zeros = problem.backward ? recipe.grad_zeros : GradZeros::keep;
    return {problem.backward ? recipe.backward : recipe.rounding,
            problem.backward,
            recipe.negate_sin,
            zeros == GradZeros::before_cast ? 0.0F : -0.0F,
            zeros == GradZeros::positive ? 0.0F : -0.0F,
            zeros == GradZeros::keep ? -0.0F : 0.0F};
  }

  /// The backward pass is the transposed map: each member takes its partner's sine, negated.
  [[nodiscard]] LASTBIT_HD PairAngles orient(PairAngles table) const {
    const float first = backward ? table.sin_second : table.sin_first;
    const float second = backward ? table.sin_first : table.sin_second;
    const bool negate = backward != negate_sin;
    return {table.cos_first, negate ? -first : first, table.cos_second, negate ? -second : second};
  }

  /// Leaves values that only await their store's rounding to `Out`.
  template <class Out, Rounding rounding_mode>
  LASTBIT_HD void rotate(float& first, float& second, const PairAngles& angles) const {
    const float x = first;
    first = lane<Out, rounding_mode>(x, angles.cos_first, -second, angles.sin_first, true);
    second = lane<Out, rounding_mode>(second, angles.cos_second, x, angles.sin_second, false);
  }

 private:
  template <class Out, Rounding rounding_mode>
  [[nodiscard]] LASTBIT_HD float lane(float x, float c, float z, float s, bool first) const {
    // Under `step` each product has a cast of its own, and only the sine's went through slices.
    const float y =
        rounding_mode == Rounding::step
            ? rope_lane<Out, rounding_mode>(x, c, add_rn(mul_rn(z, s), zero_before_cast), 1, first)
            : add_rn(rope_lane<Out, rounding_mode>(x, c, z, s, first), zero_before_cast);
    return add_rn(round_to<Out>(y), zero_after_cast);
  }
};

}  // namespace lastbit::arith
