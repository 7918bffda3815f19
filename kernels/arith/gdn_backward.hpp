// The orders and steps that autograd adds to the forward pass's, when it goes back through HF's
// chunked rule on a Hopper GPU.
#pragma once

#include "kernels/arith/plan.hpp"

namespace lastbit::arith {

/// A profile's gradients are computed in chunks of this many tokens, whatever the forward pass
/// took.
inline constexpr int gradient_chunk = 64;

/// A sum over an axis that is not the innermost in memory.
inline constexpr SumOrder strided_sum_order = state_sum_order;

/// The sum over the value heads that share a key head, for fewer than `large_group` of them.
inline constexpr SumOrder group_sum_order{.threads = 1};
inline constexpr int large_group = 64;

/// torch's sum over a whole [K, V] state, by a block of `height` rows of `width` threads. Each
/// thread makes a `thread_sum`, each row of threads is folded, and then the rows are folded. A
/// state's rows are padded with zeros to a multiple of 4, as those inside the envelope already are.
struct StateSumOrder {
  static constexpr int max_threads = 512;

  int width;
  int height;

  [[nodiscard]] constexpr SumOrder of_threads() const { return {width * height, 4}; }
};

/// A sum along a row of a [64, 64] matrix.
inline constexpr SumOrder square_row_order{.threads = 32};

/// The most threads that a sum along a row gets, in `sum_by_columns_order`.
inline constexpr int most_row_threads = 128;

/// A sum along the rows of `heads` matrices [tokens, size] that are stored by columns. A thread
/// takes as many adjacent tokens as it can load at once, and its block's rows share out a long sum.
LASTBIT_HD SumOrder sum_by_columns_order(Index heads, Index tokens, Index size) {
  const int at_once = tokens % 4 == 0 ? 4 : 2 - static_cast<int>(tokens % 2);
  const int width = floor_power_of_two(heads * tokens / at_once, 32);
  const int height =
      floor_power_of_two(size, std::min(512 / at_once / width, int{most_row_threads}));
  return {.threads = size >= std::min(16 * height, 256) ? height : 1};
}

/// The orders of one sequence's backward pass.
struct GradientOrders : SequenceOrders {
  SumOrder over_keys;  ///< a sum along a row of a [64, K] matrix
  SumOrder beta_keys;  ///< the two sums that make beta's gradient
  SumOrder beta_values;
  SumOrder key_norm;     ///< the sum in the gradient of k's l2norm; that for q is `norm`
  SumOrder over_tokens;  ///< a sum of one number from each of a chunk's tokens
  StateSumOrder state;
};

LASTBIT_HD GradientOrders gradient_orders(const GdnPlan& plan, const GdnProblem& problem,
                                          Index length) {
  constexpr Index mid_sized = 1024;
  const GdnSizes& sizes = problem.sizes;
  const Index heads = plan.invariant ? mid_sized : sizes.batch * sizes.value_heads;
  const Index chunks = ceil_div(length, gradient_chunk);
  const SequenceOrders forward = plan.orders(sizes, length);
  const auto along_row = [](Index size) { return row_sum_order(size, mid_sized, DType::float32); };
  // A solve leaves its result by columns. Joining the chunks copies it into rows, unless there is
  // only one. Likewise k's gradient is laid out as its first term is, and that is a transposed
  // product if no state after a chunk has a gradient.
  const bool one_chunk = chunks == 1 && !plan.invariant;
  const bool keys_by_columns = one_chunk && length > 1 && !problem.out.final_state.given();
  // Each head gets a row of the block. A large state is shared among all the rows instead.
  const int block_rows = floor_power_of_two(heads, 16);
  const bool large_state = sizes.key_size * sizes.value_size >= 8192;
  return {forward,
          along_row(sizes.key_size),
          one_chunk ? strided_sum_order : along_row(sizes.key_size),
          one_chunk ? strided_sum_order : along_row(sizes.value_size),
          keys_by_columns ? sum_by_columns_order(heads, length, sizes.key_size) : forward.norm,
          row_sum_order(gradient_chunk, heads * chunks, DType::float32),
          {StateSumOrder::max_threads / block_rows, large_state ? block_rows : 1}};
}

/// One row of a solve with (I + L)^T, with the tokens numbered from the last, which makes the
/// matrix lower triangular again. It is `substitute`, except that cuBLAS goes through each whole
/// block of solved rows from its far end. In the order `dot`, a block has 32 rows.
template <class Value, class Row, class Solved>
LASTBIT_HD Value substitute_transposed(SolveOrder order, int i, Value rest, const Row& row,
                                       const Solved& x) {
  const int block = order == SolveOrder::dot ? 32 : solve_block;
  const int whole = i - i % block;
  const auto turned = [=](int j) { return j < whole ? j ^ (block - 1) : j; };
  const auto dot = [&](int begin, int end) {
    return dot_chain<Value>(
        begin, end, [&](int j) { return row(turned(j)); }, [&](int j) { return x(turned(j)); });
  };
  if (order == SolveOrder::dot) return sub_rn(rest, dot(0, i));
  for (int j = 0; j < whole; j += block) rest = sub_rn(rest, dot(j, j + block));
  for (int j = whole; j < i; ++j) rest = fma_rn(-row(j), x(j), rest);
  return rest;
}

/// l2norm is y = x r, with r = rsqrt(sum(x x) + epsilon). This is the gradient of that sum, from r
/// and sum(dy x).
LASTBIT_HD float squares_gradient(float r, float dy_dot_x) {
  return mul_rn(mul_rn(dy_dot_x, -0.5F), mul_rn(mul_rn(r, r), r));
}

/// One element of x's gradient. x is both factors of its square, and each gets a term.
LASTBIT_HD float l2norm_gradient(float x, float dy, float r, float d_squares) {
  const float through_square = mul_rn(d_squares, x);
  return add_rn(add_rn(mul_rn(dy, r), through_square), through_square);
}

}  // namespace lastbit::arith
