// The recurrent rule. Eager has no matmul here: every product is rounded before it is summed.
#include "kernels/arith/exp.hpp"
#include "kernels/cpu/gdn/gdn.hpp"
#include "kernels/cpu/gdn/head.hpp"
#include "support/isa.hpp"
#include "support/parallel.hpp"

namespace lastbit::cpu {
namespace {

struct Token {
  std::array<float, max_head_size> q{};
  std::array<float, max_head_size> k{};
  std::array<float, max_head_size> v{};
  std::array<float, max_head_size> decay{};  ///< of each row of the state
  float beta = 0;
};

/// One token's update of a panel of the state's columns; returns their outputs.
Lanes step(const Token& token, const Lanes& v, const Block& state) {
  const auto row = [&](int i) { return Lanes::at(state[i]); };
  const auto read_with = [&](const auto& weights) {
    return arith::ordered_sum<Lanes, arith::state_sum_order.threads>(
        arith::state_sum_order, state.rows, [&](int i) { return mul_rn(weights[i], row(i)); });
  };
  for (int i = 0; i < state.rows; ++i) mul_rn(token.decay[i], row(i)).put(state[i]);
  const Lanes delta = mul_rn(token.beta, sub_rn(v, read_with(token.k)));
  for (int i = 0; i < state.rows; ++i) add_rn(row(i), mul_rn(token.k[i], delta)).put(state[i]);
  return read_with(token.q);
}

void run_head(const GdnHead& head, Matrix& state, Format state_format, Ticker& ticker) {
  constexpr Index tokens_per_tick = 64;
  Token token;
  std::array<float, max_head_size> out{};
  head.load_state(state);
  round_in_place(state_format, state);
  for (Index t = 0; t < head.length(); ++t) {
    head.load_query(t, token.q.data());
    head.load_key(t, token.k.data());
    head.load_value(t, token.v.data());
    for (int i = 0; i < state.rows; ++i) {
      token.decay[i] = i < head.gate_channels() ? arith::cuda_exp(head.g(t, i)) : token.decay[0];
    }
    token.beta = head.beta(t);
    for (int col = 0; col < state.cols; col += lane_count) {
      const Block panel = state.part(0, col, state.rows, lane_count);
      vectorised([&] { step(token, Lanes::at(&token.v[col]), panel).put(&out[col]); });
    }
    round_in_place(state_format, state);
    head.store_output(t, out.data());
    head.store_state_after(t, state);
    if ((t + 1) % tokens_per_tick == 0) {
      ticker.advance(tokens_per_tick / static_cast<double>(head.length()));
    }
  }
  head.store_state(state);
}

}  // namespace

void recurrent_gdn(const GdnProblem& problem, const arith::GdnPlan& plan, Format state_format,
                   const Context& context) {
  const GdnSizes& sizes = problem.sizes;
  parallel_for(sizes.sequences * sizes.value_heads, head_cost(sizes), context,
               [&](Index begin, Index end, Ticker& ticker) {
                 Matrix state(sizes.key_size, sizes.value_size);
                 for (Index task = begin; task < end; ++task) {
                   const GdnHead head(problem, plan, task);
                   if (!head.skip()) run_head(head, state, state_format, ticker);
                 }
               });
}

}  // namespace lastbit::cpu
