// Checks that every oracle's entry point makes.
#pragma once

#include "oracle/oracles.hpp"
#include "src/common/checks.hpp"

namespace lastbit::oracle {

inline void check_precision(int precision) {
  if (precision != 53 && precision != 113 && precision != 256 && precision != 512) {
    fail("precision: got ", precision, ", wanted 53, 113, 256 or 512 bits");
  }
}

/// An optional error estimate for `value`, clear of all the `others`.
inline void check_estimate(const View& error, const View& value, Arguments others) {
  if (!error.given()) return;
  const Argument estimate{"the error estimate", error};
  if (!value.given()) fail(estimate.name, ": got an array, wanted none without its output");
  require_well_formed({estimate});
  require_cpu({estimate});
  require_dtype(estimate, DType::float64, "errors are tiny");
  require_shape(estimate, shape_of(value), "its output's shape");
  require_disjoint({estimate}, others);
  if (error.size() > max_estimated_elements) {
    fail(estimate.name, ": got ", error.size(), " elements, wanted at most ",
         max_estimated_elements);
  }
}

}  // namespace lastbit::oracle
