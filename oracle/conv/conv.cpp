#include "oracle/conv/conv.hpp"
#include "oracle/scalar/evaluate.hpp"
#include "support/parallel.hpp"

namespace lastbit::oracle {
namespace {

template <class S>
S convolve(const ConvInputs& in, Index b, Index c, Index t) {
  using std::exp;
  const Index width = in.weight.shape[1];
  S sum = in.bias.given() ? read(in.bias, in.bias.offset(c)) : 0.0;
  for (Index j = 0; j < width; ++j) {
    const Index source = t - (width - 1) + j;
    if (source < 0 && !in.state.given()) continue;
    const double x = source >= 0
                         ? read(in.x, in.x.offset(b, c, source))
                         : read(in.state, in.state.offset(b, c, in.state.shape[2] + source));
    sum += S(read(in.weight, in.weight.offset(c, j))) * S(x);
  }
  return in.silu ? S(sum / (1 + exp(-sum))) : sum;
}

}  // namespace

void evaluate_conv(const ConvInputs& in, const Target& out, int precision, const Context& context) {
  const Index channels = in.x.shape[1];
  const Index tokens = in.x.shape[2];
  Sink sink(out);
  evaluate(precision, {&sink}, [&]<class S>(const S&) {
    const double cost = 100 * step_cost<S> * static_cast<double>(tokens);
    parallel_for(in.x.shape[0] * channels, cost, context, [&](Index begin, Index end, Ticker&) {
      for (Index row = begin; row < end; ++row) {
        sink.row(row).put_all(
            [&](Index t) { return convolve<S>(in, row / channels, row % channels, t); });
      }
    });
  });
}

}  // namespace lastbit::oracle
