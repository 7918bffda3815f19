// The inverse of a unit lower-triangular matrix, on the CPU or the GPU.
#pragma once

#include <cstdint>

#include "lastbit/context.hpp"
#include "lastbit/names.hpp"
#include "lastbit/request.hpp"
#include "lastbit/view.hpp"

namespace lastbit {

enum class InverseMethod : std::int32_t {
  substitution,  ///< forward substitution by columns; batch invariant
  doubling,      ///< diagonal blocks of 1, 2, 4, ... joined by two products; batch invariant
  torch,         ///< the bits of torch's `solve_triangular(I + L, I)` on Hopper, at n = 64
  fla,           ///< the bits of FLA's `solve_tril` on 4 warps, at n = 16, 32 and 64; n up to 64
};
constexpr auto names_of(InverseMethod /*any*/) {
  return name_table("substitution", "doubling", "torch", "fla");
}

inline constexpr std::int64_t max_inverse_size = 128;

/// out = (I + the strictly lower part of l)^-1 for each [n, n] matrix of l. The arithmetic is FP32,
/// rounded once to the dtype of `out`. The diagonal and upper part of l have no effect.
Parity tri_inverse(const View& l, const View& out,
                   InverseMethod method = InverseMethod::substitution, const Context& context = {});

namespace oracle {

inline constexpr std::int64_t max_matrix_size = 1024;

// Below, A is I plus the strictly lower part of each [n, n] matrix of l.

/// out = A^-1
void tri_inverse(const View& l, const View& out, const Request<View>& request = {},
                 const Context& context = {});

/// out = A^-1 b, for b of shape [..., n, m] with l's leading axes.
void tri_solve(const View& l, const View& b, const View& out, const Request<View>& request = {},
               const Context& context = {});

/// out = |A| |A^-1| in the infinity norm; `out` has l's leading axes.
void condition_number(const View& l, const View& out, const Request<View>& request = {},
                      const Context& context = {});

}  // namespace oracle
}  // namespace lastbit
