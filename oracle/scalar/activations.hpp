// Activation functions, from their definitions, in forms that lose no digits in either tail.
#pragma once

#include "oracle/scalar/scalar.hpp"

namespace lastbit::oracle {

template <class S>
S sigmoid(const S& x) {
  using std::exp;
  if (x >= S(0)) return 1 / (1 + exp(-x));
  const S small = exp(x);
  return small / (1 + small);
}

/// log(1 + exp(x))
template <class S>
S softplus(const S& x) {
  using std::abs, std::exp, std::log;
  const S small = exp(-abs(x));
  // Kahan's log1p: the ratio makes up for the rounding of the sum.
  const S sum = 1 + small;
  const S tail = sum == S(1) ? small : S(log(sum) * (small / (sum - 1)));
  return x > S(0) ? S(x + tail) : tail;
}

}  // namespace lastbit::oracle
