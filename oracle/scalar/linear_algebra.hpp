// Eigen's types, over any of the oracles' scalars.
#pragma once

#include <Eigen/Core>

#include "oracle/scalar/scalar.hpp"

namespace lastbit::oracle {
template <class S>
struct CostlyScalar : Eigen::GenericNumTraits<S> {
  static constexpr int IsSigned = 1;
  static constexpr int AddCost = Eigen::HugeCost;
  static constexpr int MulCost = Eigen::HugeCost;
};
}  // namespace lastbit::oracle

template <unsigned bits>
struct Eigen::NumTraits<lastbit::oracle::Wide<bits>>
    : lastbit::oracle::CostlyScalar<lastbit::oracle::Wide<bits>> {};
template <>
struct Eigen::NumTraits<lastbit::oracle::Ball>
    : lastbit::oracle::CostlyScalar<lastbit::oracle::Ball> {};

namespace lastbit::oracle {

template <class S>
using Matrix = Eigen::Matrix<S, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
template <class S>
using Vector = Eigen::Matrix<S, 1, Eigen::Dynamic>;

/// The last axis of `view`, from `offset` on.
template <class S>
Vector<S> read_vector(const View& view, Index offset) {
  Vector<double> x(view.shape[view.ndim - 1]);
  read_row(view, offset, x.data());
  if constexpr (std::is_same_v<S, double>) {
    return x;
  } else {
    return x.cast<S>();
  }
}

/// The last two axes of `view`, from `offset` on.
template <class S>
Matrix<S> read_matrix(const View& view, Index offset) {
  Matrix<S> x(view.shape[view.ndim - 2], view.shape[view.ndim - 1]);
  for (Index i = 0; i < x.rows(); ++i) {
    x.row(i) = read_vector<S>(view, offset + i * view.strides[view.ndim - 2]);
  }
  return x;
}

/// x = (I + the strictly lower part of l)^-1 x. `each_term` is called n (n - 1) / 2 times.
template <class S, class Callback = void (*)()>
void substitute_forward(const Matrix<S>& l, Matrix<S>& x, const Callback& each_term = [] {}) {
  for (Index i = 0; i < x.rows(); ++i) {
    for (Index j = 0; j < i; ++j) {
      x.row(i) -= l(i, j) * x.row(j);
      each_term();
    }
  }
}

}  // namespace lastbit::oracle
