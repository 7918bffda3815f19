// Matrices as values, so that the backward twin can be written as its equations are. Every operator
// is one of eager's ops, and rounds each element once.
#pragma once

#include "kernels/arith/exp.hpp"
#include "kernels/arith/gdn_backward.hpp"
#include "kernels/cpu/common/matrix.hpp"
#include "support/isa.hpp"

namespace lastbit::cpu {

struct Values : Matrix {
  /// Zeros, and then whatever `fill(matrix)` writes.
  template <class Fill>
  Values(Index row_count, Index col_count, const Fill& fill) : Matrix(row_count, col_count) {
    fill(*this);
  }
};

/// The matrix of element(i, j).
template <class Element>
Values tabulate(int rows, int cols, const Element& element) {
  const auto fill = [&](const Block& to) {
    vectorised([&] {
      for (int i = 0; i < rows; ++i) {
        for (int j = 0; j < cols; ++j) to[i][j] = element(i, j);
      }
    });
  };
  return {rows, cols, fill};
}

inline Values operator+(const Block& a, const Block& b) {
  return tabulate(a.rows, a.cols, [=](int i, int j) { return arith::add_rn(a[i][j], b[i][j]); });
}

inline Values operator-(const Block& a, const Block& b) {
  return tabulate(a.rows, a.cols, [=](int i, int j) { return arith::sub_rn(a[i][j], b[i][j]); });
}

inline Values operator-(const Block& a) {
  return tabulate(a.rows, a.cols, [=](int i, int j) { return -a[i][j]; });
}

/// Element by element. If `b` is one column, it scales the rows of `a`.
inline Values operator*(const Block& a, const Block& b) {
  if (b.cols == 1) {
    return tabulate(a.rows, a.cols, [=](int i, int j) { return arith::mul_rn(a[i][j], b[i][0]); });
  }
  return tabulate(a.rows, a.cols, [=](int i, int j) { return arith::mul_rn(a[i][j], b[i][j]); });
}

inline Values operator*(const Block& a, float b) {
  return tabulate(a.rows, a.cols, [=](int i, int j) { return arith::mul_rn(a[i][j], b); });
}

inline Values transposed(const Block& a) {
  return {a.cols, a.rows, [&](const Block& to) { transpose(a, to); }};
}

/// A column with the sum of each row.
inline Values row_sums(arith::SumOrder order, const Block& a) {
  return tabulate(a.rows, 1, [=](int i, int) {
    return arith::ordered_sum<float, arith::most_row_threads>(
        order, a.cols, [row = a[i]](int j) { return row[j]; });
  });
}

}  // namespace lastbit::cpu
