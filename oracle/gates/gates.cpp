#include "oracle/gates/gates.hpp"

#include "oracle/scalar/activations.hpp"
#include "oracle/scalar/evaluate.hpp"
#include "support/parallel.hpp"

namespace lastbit::oracle {
namespace {

/// exp magnifies the rounding of its argument by up to this, before its result underflows in FP32.
constexpr int exp_lost_bits = 8;

template <class S>
S decay_gate(const GatesProblem& problem, const GatePlace& at) {
  using std::exp;
  const GateInputs& in = problem.in;
  const S rate = exp(S(read(in.a_log, in.a_log.offset(at.head))));
  const S x = S(read(in.a, in.a.offset(at.row, at.token, at.head, at.channel))) +
              S(read(in.dt_bias, problem.bias_offset(at)));
  return problem.bounded ? S(problem.lower_bound * sigmoid<S>(rate * x)) : S(-rate * softplus(x));
}

}  // namespace

void evaluate_gates(const GatesProblem& problem, const Target& g, const Target& beta, int precision,
                    const Context& context) {
  const View& b = problem.in.b;
  const Index channels = problem.in.a.shape[3];
  Sink g_sink(g);
  Sink beta_sink(beta);
  evaluate(precision, {&g_sink, &beta_sink}, [&]<class S>(const S&) {
    const auto fill = [&](Index begin, Index end, Ticker&) {
      for (Index flat = begin; flat < end; ++flat) {
        const GatePlace at = problem.place(flat);
        if (g_sink.needs(flat)) g_sink.put(flat, decay_gate<S>(problem, at), exp_lost_bits);
        if (at.channel != 0 || !beta_sink.needs(flat / channels)) continue;
        const S logit = read(b, b.offset(at.row, at.token, at.head));
        beta_sink.put(flat / channels, S(problem.beta_factor * sigmoid(logit)));
      }
    };
    parallel_for(problem.in.a.size(), 400 * step_cost<S>, context, fill);
  });
}

}  // namespace lastbit::oracle
