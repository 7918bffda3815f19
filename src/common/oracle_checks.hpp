// Checks that every oracle's entry point makes.
#pragma once

#include "oracle/scalar/target.hpp"
#include "src/common/call.hpp"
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

/// An optional CPU float array of the given shape.
inline void check_like(const Argument& argument, Shape shape, std::string_view whose) {
  require_well_formed({argument});
  require_floats({argument}, Floats::up_to_64);
  require_cpu({argument});
  require_shape(argument, shape, whose);
}

/// The precision, and the one output of an oracle with its estimate.
inline void check_output(const View& out, Shape shape, const Request<View>& request,
                         Arguments inputs) {
  check_precision(request.precision);
  require_cpu(inputs);
  require_given({{"out", out}});
  check_like({"out", out}, shape, "the result's shape");
  require_disjoint({{"out", out}}, inputs);
  check_estimate(request.errors, out, inputs);
  require_disjoint({{"the error estimate", request.errors}}, {{"out", out}});
}

}  // namespace lastbit::oracle
