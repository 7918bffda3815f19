// The orders in which torch and cuBLAS add on a Hopper GPU. To *chain* is to add left to right,
// starting from +0; to *fold* is to add the upper half of a list to its lower half until one is
// left.
//
// `Value` is float, or a group of floats that go through the same steps side by side.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/arith/fp32.hpp"

namespace lastbit::arith {

/// One element of a batched matmul: a chain of fused multiply-adds.
template <class Value, class Left, class Right>
LASTBIT_HD Value dot_chain(int begin, int end, const Left& left, const Right& right) {
  Value sum{};
  for (int k = begin; k < end; ++k) sum = fma_rn(left(k), right(k), sum);
  return sum;
}

/// cuBLAS ends a matmul by adding +0, so a chain that has underflowed to -0 comes out as +0. That
/// makes the sign of every zero term irrelevant, and so the terms that causality zeroes may be
/// skipped. products.hpp has the exceptions.
LASTBIT_HD float finish_product(float chain) { return add_rn(chain, 0.0F); }

/// torch's `sum`. Each of `threads` threads fills a few accumulators and chains them; the threads'
/// results are then folded.
struct SumOrder {
  static constexpr int max_threads = 64;

  int threads = 1;
  /// 1: thread t's accumulator a, of 4, chains the terms t + (a + 4m) threads.
  /// 4 or 8: its accumulator a, of that many, chains the terms (t + m threads) load_width + a.
  int load_width = 1;
};

/// A sum over K of a [..., K, V] tensor, for K of 64 and more.
inline constexpr SumOrder state_sum_order{.threads = 4};

/// A sum over an FP32 last axis of 128, whatever the number of rows. Code that is given this as a
/// constant unrolls fully.
inline constexpr SumOrder order_of_128{.threads = 32, .load_width = 4};

/// What thread `thread` brings to the fold.
template <class Value, class Term>
LASTBIT_HD Value thread_sum(SumOrder order, int thread, int count, const Term& term) {
  const bool strided = order.load_width == 1;
  const int accumulators = strided ? 4 : order.load_width;
  Value total{};
  for (int a = 0; a < accumulators; ++a) {
    Value sum{};
    const int first = strided ? thread + a * order.threads : thread * order.load_width + a;
    for (int i = first; i < count; i += accumulators * order.threads) sum = add_rn(sum, term(i));
    total = add_rn(total, sum);
  }
  return total;
}

template <class Value, int max_threads = SumOrder::max_threads, class Term>
LASTBIT_HD Value ordered_sum(SumOrder order, int count, const Term& term) {
  std::array<Value, max_threads> sums{};
  for (int t = 0; t < order.threads; ++t) sums[t] = thread_sum<Value>(order, t, count, term);
  for (int half = order.threads / 2; half > 0; half /= 2) {
    for (int t = 0; t < half; ++t) sums[t] = add_rn(sums[t], sums[t + half]);
  }
  return sums[0];
}

/// torch's `cumsum`: Sklansky scans of `width` elements, each starting from the total so far.
LASTBIT_HD void ordered_scan(float* x, int count, int width) {
  for (int start = 0; start < count; start += width) {
    float* piece = x + start;
    const int size = count - start < width ? count - start : width;
    piece[0] = add_rn(piece[0], start == 0 ? 0.0F : piece[-1]);
    for (int half = 1; half < size; half *= 2) {
      for (int i = half; i < size; ++i) {
        if ((i & half) != 0) piece[i] = add_rn(piece[i], piece[(i & -half) - 1]);
      }
    }
  }
}

/// Ways through x_i = b_i - sum(j < i) L_ij x_j.
enum class SolveOrder : std::uint8_t {
  sweep,    ///< each term leaves b_i by a fused multiply-add of its own
  blocked,  ///< cuBLAS, 9 matrices or more: one dot for each whole block of 8, then a sweep
  dot,      ///< cuBLAS, up to 8 matrices: one dot over the whole row
};

inline constexpr int solve_block = 8;

/// x_i, from b_i, row i of L and the earlier x.
template <class Value, class Row, class Solved>
LASTBIT_HD Value substitute(SolveOrder order, int i, Value rest, const Row& row, const Solved& x) {
  const auto l = [&row](int j) { return row[j]; };
  if (order == SolveOrder::dot) return sub_rn(rest, dot_chain<Value>(0, i, l, x));
  int j = 0;
  for (; order == SolveOrder::blocked && j + solve_block <= i; j += solve_block) {
    rest = sub_rn(rest, dot_chain<Value>(j, j + solve_block, l, x));
  }
  for (; j < i; ++j) rest = fma_rn(-row[j], x(j), rest);
  return rest;
}

}  // namespace lastbit::arith
