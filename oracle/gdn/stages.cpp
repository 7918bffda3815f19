// The true value of each stage of the chunked form, which include/lastbit/simulate.hpp defines.
#include "oracle/gdn/gdn.hpp"
#include "oracle/gdn/head.hpp"
#include "oracle/scalar/evaluate.hpp"
#include "support/parallel.hpp"

namespace lastbit::oracle {
namespace {

using Dense = Matrix<double>;

/// Stores the stages of one chunk of one head, given as its number among all [n, Hv] of them.
void run_chunk(const GdnHead<double>& head, Index start, Index size, Dense& state,
               const simulate::Stages& stages, Index number) {
  Dense q = Dense::Zero(size, state.rows());
  Dense k = q;
  Dense v = Dense::Zero(size, state.cols());
  Vector<double> g = Vector<double>::Zero(size);
  Vector<double> beta = g;
  for (Index i = 0; i < std::min(size, head.length() - start); ++i) {
    const Token<double> token = head.token(start + i);
    q.row(i) = token.q;
    k.row(i) = token.k;
    v.row(i) = token.v;
    g(i) = token.g;
    beta(i) = token.beta;
  }

  // Each decay sums its own gates: a difference of running sums would cancel.
  Dense gamma(1, size);
  Dense decay = Dense::Zero(size, size);
  for (Index i = 0; i < size; ++i) {
    double sum = 0;
    for (Index j = i; j >= 0; --j) {
      decay(i, j) = std::exp(sum);
      sum += g(j);
    }
    gamma(0, i) = sum;
  }
  const Vector<double> from_start = gamma.row(0).array().exp();
  const Dense k_beta = beta.asDiagonal() * k;
  const Dense l =
      k_beta.lazyProduct(k.transpose()).cwiseProduct(decay).triangularView<Eigen::StrictlyLower>();
  const Dense scores =
      q.lazyProduct(k.transpose()).cwiseProduct(decay).triangularView<Eigen::Lower>();
  Dense u = beta.asDiagonal() * v;
  Dense w = from_start.asDiagonal() * k_beta;
  substitute_forward(l, u);
  substitute_forward(l, w);
  const Dense delta = u - w.lazyProduct(state);
  const Dense k_decayed = decay.row(size - 1).asDiagonal() * k;
  state = state * from_start(size - 1) + k_decayed.transpose().lazyProduct(delta);

  const auto put = [number](const View& view, const Dense& values) {
    if (!view.given()) return;
    Sink sink({view});
    for (Index i = 0; i < values.rows(); ++i) {
      sink.row(number * values.rows() + i).put_all(values.row(i));
    }
  };
  put(stages.q, q);
  put(stages.k, k);
  put(stages.gamma, gamma);
  put(stages.l, l);
  put(stages.scores, scores);
  put(stages.u, u);
  put(stages.w, w);
  put(stages.delta, delta);
  put(stages.state, state);
}

}  // namespace

void evaluate_gdn_stages(const GdnProblem& problem, std::optional<double> scale, Index chunk_size,
                         const simulate::Stages& stages, const Context& context) {
  const GdnSizes& sizes = problem.sizes;
  const double cost = 8 * head_cost<double>(sizes) * static_cast<double>(sizes.sequences);
  parallel_for(sizes.value_heads, cost, context, [&](Index begin, Index end, Ticker& ticker) {
    for (Index h = begin; h < end; ++h) {
      Index chunk = 0;
      for (Index n = 0; n < sizes.sequences; ++n) {
        const GdnHead<double> head(problem, scale, n, h);
        Dense state = head.state(problem.in.initial_state);
        for (Index start = 0; start < head.length(); start += chunk_size, ++chunk) {
          run_chunk(head, start, chunk_size, state, stages, chunk * sizes.value_heads + h);
          ticker.advance(0);
        }
      }
    }
  });
}

}  // namespace lastbit::oracle
