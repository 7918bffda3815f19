// The gradients of the gated delta rule, by reversing its steps. States are kept every sqrt(T)
// tokens and those between are found again, so memory grows as sqrt(T).
#include "oracle/gdn/gdn.hpp"
#include "oracle/gdn/head.hpp"
#include "oracle/scalar/evaluate.hpp"
#include "support/parallel.hpp"

namespace lastbit::oracle {
namespace {

/// x^T m
template <class S>
Vector<S> mix_rows(const Vector<S>& x, const Matrix<S>& m) {
  Vector<S> sum = Vector<S>::Zero(m.cols());
  for (Index i = 0; i < m.rows(); ++i) sum += x(i) * m.row(i);
  return sum;
}

/// m x
template <class S>
Vector<S> mix_columns(const Matrix<S>& m, const Vector<S>& x) {
  Vector<S> sum(m.rows());
  for (Index i = 0; i < m.rows(); ++i) sum(i) = m.row(i).cwiseProduct(x).sum();
  return sum;
}

/// m += x y^T
template <class S>
void add_outer(Matrix<S>& m, const Vector<S>& x, const Vector<S>& y) {
  for (Index i = 0; i < m.rows(); ++i) m.row(i) += x(i) * y;
}

template <class S>
S dot(const Vector<S>& x, const Vector<S>& y) {
  return x.cwiseProduct(y).sum();
}

/// What one token's step leaves for its reversal.
template <class S>
struct Step {
  Token<S> token;
  Matrix<S> decayed;  ///< exp(g) S
  Vector<S> miss;     ///< v - decayed^T k

  /// Advances `state`.
  Step(Token<S> next, Matrix<S>& state) : token(std::move(next)), decayed(state * token.decay) {
    miss = token.v - mix_rows(token.k, decayed);
    state = decayed;
    add_outer<S>(state, token.k, miss * token.beta);
  }
};

struct Sinks {
  Sink q, k, v, g, beta, initial_state;
};

/// All the value heads of one key head of one sequence: their gradients of q and k add up.
template <class S>
class KeyHeadPass {
 public:
  KeyHeadPass(const GdnProblem& problem, std::optional<double> scale, Sinks& sinks, Ticker& ticker)
      : problem_(problem), scale_(scale), sinks_(sinks), ticker_(ticker) {}

  void run(Index sequence, Index key_head) {
    const GdnSizes& sizes = problem_.sizes;
    const Index group = sizes.value_heads / sizes.key_heads;
    const GdnHead<S> first(problem_, scale_, sequence, key_head * group);
    if (!needed(first, key_head, group)) return;
    tick_ = 1 / static_cast<double>(2 * group * first.length() + 1);
    dq_ = dk_ = Matrix<S>::Zero(first.length(), sizes.key_size);
    for (Index i = 0; i < group; ++i) run_head({problem_, scale_, sequence, key_head * group + i});
    for (Index t = 0; t < first.length(); ++t) {
      const Index row = first.place(t) * sizes.key_heads + key_head;
      if (sinks_.q.wanted()) sinks_.q.row(row).put_all(dq_.row(t));
      if (sinks_.k.wanted()) sinks_.k.row(row).put_all(dk_.row(t));
    }
  }

 private:
  /// Whether this run needs any gradient of the key head, whose first value head is given.
  [[nodiscard]] bool needed(const GdnHead<S>& first, Index key_head, Index group) const {
    for (Index t = 0; t < first.length(); ++t) {
      const Index row = first.place(t) * problem_.sizes.key_heads + key_head;
      if (sinks_.q.needs_rows(row) || sinks_.k.needs_rows(row) ||
          sinks_.v.needs_rows(first.value_row(t), group))
        return true;
      for (Index gate = first.value_row(t); gate < first.value_row(t) + group; ++gate) {
        if (sinks_.g.needs(gate) || sinks_.beta.needs(gate)) return true;
      }
    }
    return sinks_.initial_state.needs_rows(first.state_row(), group * problem_.sizes.key_size);
  }

  void run_head(const GdnHead<S>& head) {
    const Index stretch = 1 + static_cast<Index>(std::sqrt(static_cast<double>(head.length())));
    std::vector<Matrix<S>> checkpoints;
    Matrix<S> state = head.state(problem_.in.initial_state);
    for (Index t = 0; t < head.length(); ++t) {
      if (t % stretch == 0) checkpoints.push_back(state);
      const Step<S> passed(head.token(t), state);
      ticker_.advance(tick_);
    }
    Matrix<S> d_state = head.state(problem_.out.final_state);
    for (; !checkpoints.empty(); checkpoints.pop_back()) {
      const Index start = (std::ssize(checkpoints) - 1) * stretch;
      std::vector<Step<S>> steps;
      for (Index t = start; t < std::min(start + stretch, head.length()); ++t) {
        steps.emplace_back(head.token(t), checkpoints.back());
        ticker_.advance(0);
      }
      for (; !steps.empty(); steps.pop_back()) {
        reverse(head, start + std::ssize(steps) - 1, steps.back(), d_state);
        ticker_.advance(tick_);
      }
    }
    for (Index i = 0; i < d_state.rows() && sinks_.initial_state.wanted(); ++i) {
      sinks_.initial_state.row(head.state_row() + i).put_all(d_state.row(i));
    }
  }

  /// Takes `d_state` from after token t to before it.
  void reverse(const GdnHead<S>& head, Index t, const Step<S>& step, Matrix<S>& d_state) {
    const Token<S>& token = step.token;
    const Vector<S> d_out = head.values(problem_.out.out, t);
    const Vector<S> delta = step.miss * token.beta;
    const Vector<S> dq = mix_columns(step.decayed, d_out) + token.k * dot(delta, d_out);
    add_outer(d_state, token.q, d_out);
    const Vector<S> d_delta = mix_rows(token.k, d_state);
    const Vector<S> dv = d_delta * token.beta;
    const Vector<S> dk = mix_columns(d_state, delta) - mix_columns(step.decayed, dv);
    add_outer<S>(d_state, token.k, -dv);

    if (sinks_.v.wanted()) sinks_.v.row(head.value_row(t)).put_all(dv);
    sinks_.beta.put(head.value_row(t), dot(d_delta, step.miss));
    sinks_.g.put(head.value_row(t), S(d_state.cwiseProduct(step.decayed).sum()));
    d_state *= token.decay;

    if (head.scale() != 0) {
      dq_.row(t) += through_norm(dq * head.scale(), token.q / head.scale(), token.q_factor);
    }
    dk_.row(t) += through_norm(dk, token.k, token.k_factor);
  }

  /// The gradient of x, from that of y = factor(x) x.
  [[nodiscard]] Vector<S> through_norm(const Vector<S>& dy, const Vector<S>& y,
                                       const S& factor) const {
    if (!problem_.l2norm) return dy;
    return (dy - y * dot(y, dy)) * factor;
  }

  const GdnProblem& problem_;
  std::optional<double> scale_;
  Sinks& sinks_;
  Ticker& ticker_;
  double tick_ = 0;
  Matrix<S> dq_;
  Matrix<S> dk_;
};

}  // namespace

void evaluate_gdn_backward(const GdnProblem& problem, std::optional<double> scale,
                           const GdnGradients& gradients, const Request<GdnGradients>& request,
                           const Context& context) {
  const GdnSizes& sizes = problem.sizes;
  const GdnGradients& errors = request.errors;
  Sinks sinks{
      Sink({gradients.q, errors.q}),       Sink({gradients.k, errors.k}),
      Sink({gradients.v, errors.v}),       Sink({gradients.g, errors.g}),
      Sink({gradients.beta, errors.beta}), Sink({gradients.initial_state, errors.initial_state})};
  evaluate(request.precision,
           {&sinks.q, &sinks.k, &sinks.v, &sinks.g, &sinks.beta, &sinks.initial_state},
           [&]<class S>(const S&) {
             parallel_for(sizes.sequences * sizes.key_heads, 10 * head_cost<S>(sizes), context,
                          [&](Index begin, Index end, Ticker& ticker) {
                            KeyHeadPass<S> pass(problem, scale, sinks, ticker);
                            for (Index task = begin; task < end; ++task) {
                              pass.run(task / sizes.key_heads, task % sizes.key_heads);
                            }
                          });
           });
}

}  // namespace lastbit::oracle
