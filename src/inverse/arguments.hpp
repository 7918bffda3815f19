// The checks of the triangular inverse's arguments, for the twin, the kernels and the oracles.
#pragma once

#include "src/common/checks.hpp"
#include "support/index.hpp"

namespace lastbit {

/// Checks that l is a batch of square matrices, and returns how many.
Index check_matrices(const Argument& l, Index max_size, Floats floats);

/// As `check_matrices`, with an output of l's shape.
Index check_inverse(const View& l, const View& out, Index max_size, Floats floats);

}  // namespace lastbit
