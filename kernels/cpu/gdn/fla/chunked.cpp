// FLA's chunked rule. R rounds to the inputs' dtype, and every matrix product is a tensor core's.
// For each chunk, with gamma the running sum of g log2(e) and D_ij = 2^(gamma_i - gamma_j):
//
//   L = strictly lower (k k^T) D beta          scores = R(lower (q k^T) D scale)
//   A = R((I + L)^-1)                          W = R(A R(k beta 2^gamma)),  U = R(A R(v beta))
//   delta = U - W R(S)                         out = (q R(S)) 2^gamma scale + scores R(delta)
//   S = S 2^gamma_last + k^T R(delta 2^(gamma_last - gamma))
#include "kernels/cpu/common/tensor_product.hpp"
#include "kernels/cpu/gdn/fla/inverse.hpp"
#include "kernels/cpu/gdn/fla/steps.hpp"

namespace lastbit::cpu::fla {
namespace {

using arith::add_rn;
using arith::ex2_approx;
using arith::mul_rn;
using arith::sub_rn;
using arith::fla::chunk;
using PerToken = std::array<float, chunk>;

/// Each half is scanned by one warp, which adds the value 1, 2, 4, 8 and 16 places before.
void running_sum(PerToken& x) {
  constexpr int half = chunk / 2;
  for (int distance = 1; distance < half; distance *= 2) {
    for (int i = chunk - 1; i >= 0; --i) {
      if (i % half >= distance) x[i] = add_rn(x[i], x[i - distance]);
    }
  }
  for (int i = half; i < chunk; ++i) x[i] = add_rn(x[i], x[half - 1]);
}

class ChunkedRule {
 public:
  ChunkedRule(const GdnProblem& problem, const Plan& plan)
      : plan_(plan),
        l2norm_(problem.l2norm),
        format_(problem.in.q.dtype == DType::float16 ? Format::float16 : Format::bfloat16),
        key_size_(static_cast<int>(problem.sizes.key_size)),
        value_size_(static_cast<int>(problem.sizes.value_size)) {}

  void run(const GdnHead& head, Ticker& ticker) {
    const Index chunks = ceil_div(head.length(), chunk);
    load_state(head, state_);
    for (Index start = 0; start < head.length(); start += chunk) {
      tokens_ = static_cast<int>(std::min<Index>(chunk, head.length() - start));
      load(head, start);
      find_decays();
      find_scores();
      solve();
      find_outputs();
      update_state();
      for (int i = 0; i < tokens_; ++i) head.store_output(start + i, out_[i]);
      ticker.advance(1 / static_cast<double>(chunks));
    }
    head.store_state(state_);
  }

 private:
  void multiply(const Block& a, const Block& b, Matrix& c) const {
    c.clear();
    add_tensor_product(format_, a, b, c);
  }

  template <class Value>
  void assign_rounded(const Block& to, const Value& value) const {
    assign(to, value);
    round_in_place(format_, to);
  }

  void load(const GdnHead& head, Index start) {
    for (Matrix* padded : {&q_, &k_, &v_}) padded->clear();
    gamma_ = beta_ = {};
    for (int i = 0; i < tokens_; ++i) {
      head.load_query(start + i, q_[i]);
      head.load_key(start + i, k_[i]);
      head.load_value(start + i, v_[i]);
      gamma_[i] = head.g(start + i);
      beta_[i] = head.beta(start + i);
    }
    if (!l2norm_) return;
    for (const Matrix* x : {&q_, &k_}) {
      vectorised([&] {
        for (int i = 0; i < tokens_; ++i)
          normalise((*x)[i], key_size_, arith::fla::chunked_norm_run);
      });
      round_in_place(format_, *x);
    }
  }

  void find_decays() {
    running_sum(gamma_);
    for (float& x : gamma_) x = mul_rn(x, arith::fla::log2e);
    for (int i = 0; i < chunk; ++i) {
      from_start_[i] = ex2_approx(gamma_[i]);
      to_end_[i] = ex2_approx(sub_rn(gamma_[tokens_ - 1], gamma_[i]));
      for (int j = 0; j <= i; ++j) decay_[i][j] = ex2_approx(sub_rn(gamma_[i], gamma_[j]));
    }
  }

  void find_scores() {
    transpose(k_, k_transposed_);
    multiply(q_, k_transposed_, scores_);
    assign_rounded(scores_, [&](int i, int j) {
      return j <= i ? mul_rn(mul_rn(scores_[i][j], decay_[i][j]), plan_.scale) : 0.0F;
    });
  }

  void solve() {
    multiply(k_, k_transposed_, decayed_);
    assign(decayed_, [&](int i, int j) { return mul_rn(decayed_[i][j], decay_[i][j]); });
    inverse_.clear();
    invert_chunk(plan_, decayed_, beta_.data(), inverse_);
    round_in_place(format_, inverse_);

    assign(k_, [&](int i, int j) { return mul_rn(k_[i][j], beta_[i]); });
    if (plan_.narrow_beta) round_in_place(format_, k_);
    assign_rounded(k_, [&](int i, int j) { return mul_rn(k_[i][j], from_start_[i]); });
    multiply(inverse_, k_, w_);
    round_in_place(format_, w_);

    assign_rounded(v_, [&](int i, int j) { return mul_rn(v_[i][j], beta_[i]); });
    multiply(inverse_, v_, u_);
    round_in_place(format_, u_);
  }

  void find_outputs() {
    assign_rounded(rounded_state_, [&](int i, int j) { return state_[i][j]; });
    multiply(w_, rounded_state_, delta_);
    assign(delta_, [&](int i, int j) { return sub_rn(u_[i][j], delta_[i][j]); });
    multiply(q_, rounded_state_, out_);
    assign(out_,
           [&](int i, int j) { return mul_rn(mul_rn(out_[i][j], from_start_[i]), plan_.scale); });
    assign_rounded(rounded_delta_, [&](int i, int j) { return delta_[i][j]; });
    add_tensor_product(format_, scores_, rounded_delta_, out_);
  }

  void update_state() {
    const float decay = from_start_[tokens_ - 1];
    assign(state_, [&](int i, int j) { return mul_rn(state_[i][j], decay); });
    assign_rounded(rounded_delta_, [&](int i, int j) { return mul_rn(delta_[i][j], to_end_[i]); });
    add_tensor_product(format_, k_transposed_, rounded_delta_, state_);
  }

  const Plan& plan_;
  bool l2norm_;
  Format format_;
  int key_size_;
  int value_size_;
  int tokens_ = 0;  // of this chunk; zeros pad it

  PerToken gamma_{};
  PerToken beta_{};
  PerToken from_start_{};  // 2^gamma
  PerToken to_end_{};      // 2^(gamma_last - gamma)
  Matrix decay_{chunk, chunk};
  Matrix decayed_{chunk, chunk};  // (k k^T) D
  Matrix scores_{chunk, chunk};
  Matrix inverse_{chunk, chunk};
  Matrix q_{chunk, key_size_};
  Matrix k_{chunk, key_size_};  // `solve` scales it, and v, in place
  Matrix w_{chunk, key_size_};
  Matrix k_transposed_{key_size_, chunk};
  Matrix v_{chunk, value_size_};
  Matrix u_{chunk, value_size_};
  Matrix delta_{chunk, value_size_};
  Matrix rounded_delta_{chunk, value_size_};
  Matrix out_{chunk, value_size_};
  Matrix state_{key_size_, value_size_};
  Matrix rounded_state_{key_size_, value_size_};
};

}  // namespace

void chunked_gdn(const GdnProblem& problem, const Plan& plan, const Context& context) {
  for_each_head<ChunkedRule>(problem, plan, 8 * head_cost(problem.sizes), context);
}

}  // namespace lastbit::cpu::fla
