// FLA's recurrent rule: chains of FMAs, with no tensor core.
#include "kernels/cpu/gdn/fla/steps.hpp"
#include "support/isa.hpp"

namespace lastbit::cpu::fla {
namespace {

using Row = std::array<float, max_head_size>;

class RecurrentRule {
 public:
  RecurrentRule(const GdnProblem& problem, const Plan& plan)
      : plan_(plan),
        l2norm_(problem.l2norm),
        state_(problem.sizes.key_size, problem.sizes.value_size) {}

  void run(const GdnHead& head, Ticker& ticker) {
    constexpr Index tokens_per_tick = 64;
    load_state(head, state_);
    for (Index t = 0; t < head.length(); ++t) {
      vectorised([&] {
        load(head, t);
        for (int col = 0; col < state_.cols; col += lane_count) step(col);
      });
      head.store_output(t, out_.data());
      if ((t + 1) % tokens_per_tick == 0) {
        ticker.advance(tokens_per_tick / static_cast<double>(head.length()));
      }
    }
    head.store_state(state_);
  }

 private:
  void load(const GdnHead& head, Index t) {
    const int size = state_.rows;
    head.load_query(t, q_.data());
    head.load_key(t, k_.data());
    head.load_value(t, v_.data());
    if (l2norm_) {
      normalise(q_.data(), size, size / 32);
      normalise(k_.data(), size, size / 32);
    }
    for (int i = 0; i < size; ++i) q_[i] = arith::mul_rn(q_[i], plan_.scale);
    decay_ = arith::fla::token_decay(head.g(t));
    beta_ = head.beta(t);
  }

  /// S^T weights, for the columns from `col` on.
  [[nodiscard]] Lanes read(const Row& weights, int col, bool swapped = false) const {
    std::array<Lanes, 8> sums;
    const int chains = plan_.chains;
    for (int r = 0; r < chains; ++r) {
      sums[r] = arith::fla::chain(
          state_.rows / chains, [&](int i) { return weights[r + i * chains]; },
          [&](int i) { return Lanes::at(state_[r + i * chains] + col); }, swapped);
    }
    return fold(sums.data(), chains);
  }

  /// S^T k.
  [[nodiscard]] Lanes recall(int col) const {
    if (!plan_.swaps_fourth_column) return read(k_, col);
    std::array<float, lane_count> sums{};
    std::array<float, lane_count> swapped{};
    read(k_, col).put(sums.data());
    read(k_, col, true).put(swapped.data());
    for (int j = 3; j < lane_count; j += 4) sums[j] = swapped[j];
    return Lanes::at(sums.data());
  }

  void step(int col) {
    for (int i = 0; i < state_.rows; ++i) {
      mul_rn(decay_, Lanes::at(state_[i] + col)).put(state_[i] + col);
    }
    const Lanes delta = mul_rn(beta_, sub_rn(Lanes::at(&v_[col]), recall(col)));
    for (int i = 0; i < state_.rows; ++i) {
      fma_rn(k_[i], delta, Lanes::at(state_[i] + col)).put(state_[i] + col);
    }
    read(q_, col).put(&out_[col]);
  }

  const Plan& plan_;
  bool l2norm_;
  Matrix state_;
  Row q_{};
  Row k_{};
  Row v_{};
  Row out_{};
  float decay_ = 0;
  float beta_ = 0;
};

}  // namespace

void recurrent_gdn(const GdnProblem& problem, const Plan& plan, const Context& context) {
  for_each_head<RecurrentRule>(problem, plan, head_cost(problem.sizes), context);
}

}  // namespace lastbit::cpu::fla
