// How to ask an oracle. An oracle is the mathematics of an op, from its definition, in double or
// wider arithmetic, and shares no arithmetic with the twins. It runs on the CPU and takes any float
// dtype, FP64 included; each result is rounded once, to nearest even, to the dtype of its output.
#pragma once

#include <cstdint>

namespace lastbit::oracle {

/// How to compute an op's `Outputs`.
template <class Outputs>
struct Request {
  /// Significant bits of the working arithmetic: 53 (double), 113, 256 or 512.
  int precision = 53;
  /// Optional FP64 arrays shaped like the outputs. They receive the oracle's own absolute error,
  /// before the rounding to the output's dtype, as found by a second run at the next precision.
  Outputs errors{};
};

/// An error estimate keeps every result at the higher precision, so it has a limit of its own.
inline constexpr std::int64_t max_estimated_elements = std::int64_t{1} << 24;

}  // namespace lastbit::oracle
