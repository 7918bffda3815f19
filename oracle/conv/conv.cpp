#include "oracle/conv/conv.hpp"
#include "oracle/scalar/evaluate.hpp"
#include "support/parallel.hpp"

namespace lastbit::oracle {
namespace {

template <class S>
void convolve(const ConvInputs& in, const ConvSequence& sequence, Index c, Index t,
              const Sink::Row& out) {
  using std::abs, std::exp;
  const Index width = in.weight.shape[1];
  S sum = in.bias.given() ? read(in.bias, in.bias.offset(c)) : 0.0;
  S largest = abs(sum);
  for (Index j = 0; j < width; ++j) {
    const Index source = t - (width - 1) + j;
    if (source < 0 && !in.state.given()) continue;
    const double x =
        source >= 0 ? read(in.x, in.x.offset(sequence.row, c, sequence.start + source))
                    : read(in.state, in.state.offset(sequence.slot, c, in.state.shape[2] + source));
    const S term = S(read(in.weight, in.weight.offset(c, j))) * S(x);
    sum += term;
    largest = std::max(largest, abs(term));
  }
  // The additions can lose 3 bits, and SiLU 7 more before its result underflows in FP32.
  constexpr int lost_bits = 10;
  out.put(sequence.start + t, in.silu ? S(sum / (1 + exp(-sum))) : sum,
          cancelled_bits(sum, largest) + lost_bits);
}

}  // namespace

void evaluate_conv(const ConvProblem& problem, const Target& out, int precision,
                   const Context& context) {
  const ConvInputs& in = problem.in;
  const Index channels = in.x.shape[1];
  const Index tokens = in.x.shape[2];
  std::vector<Index> packed_in;  // the sequence of each token, if they are packed
  for (Index n = 0; in.cu_seqlens.given() && n < problem.sequences; ++n) {
    packed_in.insert(packed_in.end(), problem.sequence(n).length, n);
  }
  Sink sink(out);
  evaluate(precision, {&sink}, [&]<class S>(const S&) {
    parallel_for(in.x.size(), 100 * step_cost<S>, context, [&](Index begin, Index end, Ticker&) {
      for (Index row = begin / tokens; row * tokens < end; ++row) {
        const Sink::Row results = sink.row(row);
        const Index stop = std::min(tokens, end - row * tokens);
        for (Index t = std::max<Index>(begin - row * tokens, 0); t < stop; ++t) {
          if (!results.needs(t)) continue;
          const ConvSequence sequence =
              problem.sequence(packed_in.empty() ? row / channels : packed_in[t]);
          convolve<S>(in, sequence, row % channels, t - sequence.start, results);
        }
      }
    });
  });
}

}  // namespace lastbit::oracle
