// A checked call for the gradients of the gated delta rule.
#pragma once

#include "lastbit/gdn_backward.hpp"
#include "support/problems/gdn.hpp"

namespace lastbit {

/// `out` holds the upstream gradients, which are only read.
struct GdnBackwardProblem : GdnProblem {
  GdnGradients gradients;
};

}  // namespace lastbit
