// One value head of one sequence, read exactly.
#pragma once

#include <optional>

#include "oracle/scalar/linear_algebra.hpp"
#include "support/problems/gdn_prefetch.hpp"

namespace lastbit::oracle {

template <class S>
struct Token {
  Vector<S> q;  ///< normalised and scaled
  Vector<S> k;  ///< normalised
  Vector<S> v;
  S g;
  S decay;  ///< exp(g)
  /// With a gate for each channel, what each row of the state decays by; `decay` is then 1.
  Vector<S> row_decays;
  S beta;
  S q_factor;  ///< what l2norm multiplied q by, or 1
  S k_factor;
};

template <class S>
class GdnHead {
 public:
  GdnHead(const GdnProblem& problem, std::optional<double> scale, Index sequence, Index head)
      : problem_(problem), sequence_(problem.sequence(sequence)), number_(sequence), head_(head) {
    using std::sqrt;
    scale_ = scale ? S(*scale) : 1 / sqrt(S(static_cast<double>(problem.sizes.key_size)));
  }

  [[nodiscard]] Index length() const { return sequence_.length; }
  [[nodiscard]] const S& scale() const { return scale_; }

  /// Token t's place among the B T tokens, its row of a [B, T, Hv, ...] array, and the first row of
  /// this head's state.
  [[nodiscard]] Index place(Index t) const {
    return sequence_.row * problem_.sizes.tokens + sequence_.start + t;
  }
  [[nodiscard]] Index value_row(Index t) const {
    return place(t) * problem_.sizes.value_heads + head_;
  }
  [[nodiscard]] Index state_row() const {
    return (number_ * problem_.sizes.value_heads + head_) * problem_.sizes.key_size;
  }

  /// Token t of an array shaped like v.
  [[nodiscard]] Vector<S> values(const View& view, Index t) const {
    return read_vector<S>(view, offset(view, t, head_));
  }

  /// This head's matrix of an array shaped like the state; zeros if it is not given.
  [[nodiscard]] Matrix<S> state(const View& view) const {
    if (view.given()) return read_matrix<S>(view, view.offset(number_, head_));
    return Matrix<S>::Zero(problem_.sizes.key_size, problem_.sizes.value_size);
  }

  [[nodiscard]] Token<S> token(Index t) const {
    using std::exp;
    const GdnInputs& in = problem_.in;
    const Index key_head = problem_.key_head(head_);
    prefetch_ahead(problem_, sequence_, t, head_);
    Token<S> token;
    token.q = read_vector<S>(in.q, offset(in.q, t, key_head));
    token.k = read_vector<S>(in.k, offset(in.k, t, key_head));
    token.v = values(in.v, t);
    if (has_channel_gates(in)) {
      token.row_decays = values(in.g, t);
      for (S& entry : token.row_decays) entry = exp(entry);
      token.g = 0;
    } else {
      token.g = read(in.g, offset(in.g, t, head_));
    }
    token.decay = exp(token.g);
    token.beta = read(in.beta, offset(in.beta, t, head_));
    token.q_factor = norm_factor(token.q);
    token.k_factor = norm_factor(token.k);
    token.q *= S(token.q_factor * scale_);
    token.k *= token.k_factor;
    return token;
  }

 private:
  [[nodiscard]] Index offset(const View& view, Index t, Index head) const {
    return view.offset(sequence_.row, sequence_.start + t, head);
  }

  [[nodiscard]] S norm_factor(const Vector<S>& x) const {
    using std::sqrt;
    static const S epsilon = S(1) / 1'000'000;
    return problem_.l2norm ? S(1 / sqrt(x.cwiseProduct(x).sum() + epsilon)) : S(1);
  }

  const GdnProblem& problem_;
  Sequence sequence_;
  Index number_;
  Index head_;
  S scale_;
};

/// A guess at the nanoseconds of one pass over a head.
template <class S>
double head_cost(const GdnSizes& sizes) {
  const Index tokens = sizes.batch * sizes.tokens / std::max<Index>(sizes.sequences, 1) + 1;
  return step_cost<S> * static_cast<double>(tokens * sizes.key_size * sizes.value_size);
}

}  // namespace lastbit::oracle
