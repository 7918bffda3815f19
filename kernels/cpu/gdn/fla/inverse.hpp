// (I + L)^-1 for one chunk, as FLA's chunked rule finds it on tensor cores.
#pragma once

#include "kernels/arith/fla_steps.hpp"
#include "kernels/cpu/common/matrix.hpp"
#include "support/isa.hpp"

namespace lastbit::cpu::fla {

/// L is strictly lower, and row i of it is row i of `decayed` times beta[i]. It comes as these two
/// factors because some steps use their exact product. Writes the lower part of x.
void invert_chunk(const arith::fla::Plan& plan, const Block& decayed, const float* beta,
                  const Block& x);

/// to_ij = value(i, j)
template <class Value>
void assign(const Block& to, const Value& value) {
  vectorised([&] {
    for (int i = 0; i < to.rows; ++i) {
      for (int j = 0; j < to.cols; ++j) to[i][j] = value(i, j);
    }
  });
}

}  // namespace lastbit::cpu::fla
