// The inner loop of the backward pass's matrix products. Every element is `arith::dot_chain` and
// `arith::finish_product`, so terms that causality zeroes may be skipped.
#pragma once

#include "kernels/arith/orders.hpp"
#include "kernels/cuda/common/vectors.cuh"

namespace lastbit::cuda::backward {

/// Where the rows of a matrix lie in shared memory. A `skew` after every 4 rows makes neighbouring
/// groups of 4 x 4 start in different banks.
template <int stride, int skew = 0>
struct RowLayout {
  static constexpr int offset(int row) { return row * stride + (row >> 2) * skew; }
};

/// A thread's elements of a^T b, in groups of 4 x 4. Both operands lie in shared memory with a row
/// for each term. With adjacent terms instead, more of the multiply-adds read two operands from
/// one bank of registers, which costs up to a sixth of the speed.
template <int row_groups, int col_groups>
class RegisterTile {
 public:
  /// From one group to the next. Other threads have the 15 groups of rows, and the 7 of
  /// columns, in between.
  static constexpr int row_step = 64;
  static constexpr int col_step = 4 * ThreadGrid::cols;

  /// Adds `count` terms, a multiple of 16. `a` and `b` point at the first term of the thread's
  /// first row and column. Each term's operands are loaded a term ahead.
  template <class LayoutOfA, class LayoutOfB, int unrolled_terms>
  __device__ __forceinline__ void add_terms(const float* a, const float* b, int count) {
    static_assert(unrolled_terms % 4 == 0 && 16 % unrolled_terms == 0);
    const auto load = [&](int k) {
      Term term;
#pragma unroll
      for (int i = 0; i < row_groups; ++i) {
        term.a[i] = load_in_order<4>(a + LayoutOfA::offset(k) + i * row_step);
      }
#pragma unroll
      for (int j = 0; j < col_groups; ++j) {
        term.b[j] = load_in_order<4>(b + LayoutOfB::offset(k) + j * col_step);
      }
      return term;
    };
    Term next = load(0);
#pragma unroll 1
    do {
      count -= unrolled_terms;
#pragma unroll
      for (int k = 1; k <= unrolled_terms; ++k) {
        const Term term = next;
        // After the last term an earlier one is loaded again, which is cheaper than a branch.
        if (k == unrolled_terms && count > 0) {
          a += LayoutOfA::offset(unrolled_terms);
          b += LayoutOfB::offset(unrolled_terms);
        }
        next = load(k % unrolled_terms);
        add(term);
      }
    } while (count > 0);
  }

  /// Group (i, j) of the finished product.
  [[nodiscard]] __device__ __forceinline__ Tile<4, 4> group(int i, int j) const {
    Tile<4, 4> x;
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      x[n / 4][n % 4] = arith::finish_product(sums_[4 * i + n / 4][4 * j + n % 4]);
    }
    return x;
  }

 private:
  struct Term {
    Tile<row_groups, 4> a;
    Tile<col_groups, 4> b;
  };

  __device__ __forceinline__ void add(const Term& term) {
#pragma unroll
    for (int step = 0; step < 16 * row_groups * col_groups; ++step) {
      const auto [i, j] = serpentine(step, 4 * col_groups);
      sums_[i][j] = arith::fma_rn(term.a[i / 4][i % 4], term.b[j / 4][j % 4], sums_[i][j]);
    }
  }

  Tile<4 * row_groups, 4 * col_groups> sums_{};
};

}  // namespace lastbit::cuda::backward
