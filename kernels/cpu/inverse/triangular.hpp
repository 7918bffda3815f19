// Solves and inverses of I + L. Each takes L with zeros on and above its diagonal.
#pragma once

#include "kernels/cpu/common/matrix.hpp"
#include "kernels/cpu/inverse/inverse.hpp"

namespace lastbit::cpu {

void keep_strictly_lower(const Block& l);

/// x = (I + l)^-1 x, each row rounded to `format` as it is found.
void solve_in_place(arith::SolveOrder order, const Block& l, const Matrix& x,
                    Format format = Format::float32);

/// l is already rounded to the plan's format. Substitution has no matrix products to narrow.
void invert(const InversePlan& plan, const Block& l, const Matrix& x, ProductFormats products = {});

/// The inverse as transformers built it before 5.17.
void invert_by_rows(const Block& l, const Matrix& x, Format format);

}  // namespace lastbit::cpu
