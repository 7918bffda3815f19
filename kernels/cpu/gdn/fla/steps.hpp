// What both of FLA's rules do alike.
#pragma once

#include "kernels/cpu/gdn/fla/fla.hpp"
#include "kernels/cpu/gdn/head.hpp"
#include "support/parallel.hpp"

namespace lastbit::cpu::fla {

using arith::fla::Plan;

/// Adds `count` partial sums, a power of two, as a warp's butterfly does: the halves first.
template <class Sum>
Sum fold(Sum* sums, int count) {
  using arith::add_rn;
  for (int half = count / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] = add_rn(sums[i], sums[i + half]);
  }
  return sums[0];
}

/// The l2norm of a row, where each thread chains the squares of `run` neighbours.
inline void normalise(float* x, int size, int run) {
  std::array<float, 32> sums{};
  for (int thread = 0; thread < size / run; ++thread) {
    const auto own = [&](int i) { return x[thread * run + i]; };
    sums[thread] = arith::fla::chain(run, own, own);
  }
  const float factor = arith::fla::norm_factor(fold(sums.data(), size / run));
  for (int i = 0; i < size; ++i) x[i] = arith::mul_rn(x[i], factor);
}

/// Calls `Rule(problem, plan).run(head, ticker)` for each head of each sequence, in parallel. The
/// heads give q and k as they are stored.
template <class Rule>
void for_each_head(const GdnProblem& problem, const Plan& plan, double cost,
                   const Context& context) {
  GdnProblem raw = problem;
  raw.l2norm = false;
  const arith::GdnPlan unscaled;
  parallel_for(problem.sizes.sequences * problem.sizes.value_heads, cost, context,
               [&](Index begin, Index end, Ticker& ticker) {
                 Rule rule(problem, plan);
                 for (Index task = begin; task < end; ++task) {
                   const GdnHead head(raw, unscaled, task);
                   if (!head.skip()) rule.run(head, ticker);
                 }
               });
}

/// FLA adds the initial state to zeros, which makes -0 into +0.
inline void load_state(const GdnHead& head, Matrix& state) {
  head.load_state(state);
  for (int i = 0; i < state.rows; ++i) {
    for (int j = 0; j < state.cols; ++j) state[i][j] = arith::add_rn(state[i][j], 0);
  }
}

}  // namespace lastbit::cpu::fla
