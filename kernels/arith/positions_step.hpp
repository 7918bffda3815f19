// RoPE from positions: a token's row of the tables is made, used for all its heads, and dropped.
#pragma once

#include "kernels/arith/rope_step.hpp"
#include "kernels/arith/tables_step.hpp"

namespace lastbit::arith {

struct PositionsJob {
  TablesJob tables;  ///< with nowhere to store them
  RopeProblem rope;  ///< with no tables to read
};

/// Turns one pair of a head, from `x` to `y`. `row` has an entry for each pair of the token.
template <class T>
LASTBIT_HD void turn_pair(const RopeProblem& rope, const CosSin* row, Index pair, const T* x,
                          Index x_step, T* y, Index y_step) {
  const RopePass pass = RopePass::of(rope);
  const bool narrow_tables = rope.recipe.rounding == Rounding::step || rope.recipe.round_tables;
  const auto entry = [&](float value) { return narrow_tables ? round_to<T>(value) : value; };
  const auto [i, j] = rope.table_entries(pair);
  const PairAngles angles =
      pass.orient({entry(row[i].cos), entry(row[i].sin), entry(row[j].cos), entry(row[j].sin)});

  const PairIndex from = pair_lanes(rope.reads_adjacent(), pair, rope.pairs);
  const PairIndex to = pair_lanes(rope.writes_adjacent(), pair, rope.pairs);
  float first = widen(x[from.first * x_step]);
  float second = widen(x[from.second * x_step]);
  with_rounding(pass.rounding,
                [&](auto rounding) { pass.rotate<T, rounding>(first, second, angles); });
  y[to.first * y_step] = narrow<T>(first);
  y[to.second * y_step] = narrow<T>(second);
}

/// One head of token t of row b. It is shared out in `shares`, of which this is number `share`.
template <class T>
LASTBIT_HD void turn_head(const RopeProblem& rope, const RopeOperand& operand, const CosSin* row,
                          Index b, Index t, Index head, int share, int shares) {
  const auto& [in, out] = operand;
  const Index size = in.shape[3];
  const Index x_step = in.strides[3];
  const Index y_step = out.strides[3];
  const T* x = elements<const T>(in) + in.offset(b, t, head);
  T* y = elements<T>(out) + out.offset(b, t, head);
  const Index start = rope.rotated_start(size);
  for (Index pair = share; pair < rope.pairs; pair += shares) {
    turn_pair(rope, row, pair, x + start * x_step, x_step, y + start * y_step, y_step);
  }
  const float zero = RopePass::of(rope).zero_for_passed;
  const Index end = rope.passed_start() + size - 2 * rope.pairs;
  for (Index i = rope.passed_start() + share; i < end; i += shares) {
    y[i * y_step] = narrow<T>(add_rn(widen(x[i * x_step]), zero));
  }
}

}  // namespace lastbit::arith
