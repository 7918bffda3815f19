// The norms' checked arguments: what src/ hands to the oracles, the twins and the kernels.
#pragma once

#include <array>

#include "lastbit/norm.hpp"
#include "support/problems/rope.hpp"

namespace lastbit {

/// How many rows a view of 4 axes has.
constexpr Index row_count(const View& view) {
  return view.shape[0] * view.shape[1] * view.shape[2];
}

struct GatedNormProblem {
  GatedNormInputs in;  ///< x and the gate have 4 axes
  View out;
  Activation activation = Activation::silu;
};

struct NormRopeProblem {
  RopeProblem rope;
  std::array<View, 2> weights;  ///< q's and k's
};

}  // namespace lastbit
