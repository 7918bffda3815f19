// The check of the gates' options, which the decode step takes too.
#pragma once

#include <cmath>

#include "lastbit/gates.hpp"
#include "src/common/checks.hpp"

namespace lastbit {

inline void check_gate_options(const GateOptions& options) {
  require_enum("softplus", options.softplus);
  if (options.lower_bound && !std::isfinite(*options.lower_bound)) {
    fail("lower_bound: got ", *options.lower_bound, ", wanted a finite number");
  }
  if (!std::isfinite(options.beta_factor)) {
    fail("beta_factor: got ", options.beta_factor, ", wanted a finite number");
  }
}

}  // namespace lastbit
