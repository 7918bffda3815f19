#include "oracle/norm/norm.hpp"

#include "oracle/scalar/activations.hpp"
#include "oracle/scalar/evaluate.hpp"
#include "support/parallel.hpp"

namespace lastbit::oracle {
namespace {

/// (offset + weight) x / sqrt(mean(x^2) + eps), for a row of a view of 4 axes.
template <class S>
std::vector<S> weighted_norm(const View& x, Index row, const View& weight, double offset,
                             double eps) {
  using std::sqrt;
  const Index size = x.shape[3];
  std::vector<double> values(static_cast<std::size_t>(size));
  read_row(x, x.flat_offset(row, 3), values.data());
  // An exact factor on the row keeps the squares of FP64 inputs within a double's range.
  double largest = sqrt(eps);
  for (const double value : values) largest = std::max(largest, std::abs(value));
  const S unit = largest > 0x1p400 ? 0x1p-600 : largest < 0x1p-400 ? 0x1p600 : 1.0;
  S sum = 0;
  for (const double value : values) sum += (S(value) * unit) * (S(value) * unit);
  const S root = sqrt(sum / S(static_cast<double>(size)) + S(eps) * unit * unit);
  std::vector<S> normed;
  normed.reserve(values.size());
  for (Index i = 0; i < size; ++i) {
    const S factor = S(offset) + S(read(weight, weight.offset(i)));
    normed.push_back(factor * (S(values[i]) * unit / root));
  }
  return normed;
}

template <class S>
void put_rotated(const RopeProblem& rope, Index token, const std::vector<S>& x,
                 const Sink::Row& to) {
  const Index pairs = rope.pairs;
  const auto entry = [&](const View& table, Index i) {
    return S(read(table, table.offset(token / rope.tokens, token % rope.tokens, i)));
  };
  for (Index i = 0; i < 2 * pairs; ++i) {
    using std::abs;
    const S own = x[i] * entry(rope.cos, i);
    const S y = own + (i < pairs ? -x[i + pairs] : x[i - pairs]) * entry(rope.sin, i);
    to.put(i, y, cancelled_bits<S>(y, abs(own)));
  }
  for (Index i = 2 * pairs; i < std::ssize(x); ++i) to.put(i, x[i]);
}

}  // namespace

void evaluate_gated_norm(const GatedNormProblem& problem, double eps, const Target& out,
                         int precision, const Context& context) {
  const GatedNormInputs& in = problem.in;
  Sink sink(out);
  evaluate(precision, {&sink}, [&]<class S>(const S&) {
    const auto work = [&](Index begin, Index end, Ticker&) {
      for (Index row = begin; row < end; ++row) {
        if (!sink.needs_rows(row)) continue;
        const std::vector<S> normed = weighted_norm<S>(in.x, row, in.weight, -0.0, eps);
        const Index start = in.gate.flat_offset(row, 3);
        sink.row(row).put_all([&](Index i) -> S {
          const S gate = read(in.gate, start + i * in.gate.strides[3]);
          const S gated = normed[i] * sigmoid(gate);
          return problem.activation == Activation::silu ? gated * gate : gated;
        });
      }
    };
    const double cost = 100 * step_cost<S> * static_cast<double>(in.x.shape[3]);
    parallel_for(row_count(in.x), cost, context, work);
  });
}

void evaluate_norm_rope(const NormRopeProblem& problem, const NormRopeOptions& options,
                        const std::array<View, 2>& errors, int precision, const Context& context) {
  const RopeProblem& rope = problem.rope;
  std::array sinks{Sink({rope.operands[0].out, errors[0]}),
                   Sink({rope.operands[1].out, errors[1]})};
  const Index q_rows = row_count(rope.operands[0].in);
  evaluate(precision, {&sinks.front(), &sinks.back()}, [&]<class S>(const S&) {
    const auto work = [&](Index begin, Index end, Ticker&) {
      for (Index task = begin; task < end; ++task) {
        const int which = task < q_rows ? 0 : 1;
        const Index row = task - which * q_rows;
        if (!sinks[which].needs_rows(row)) continue;
        const View& x = rope.operands[which].in;
        const std::vector<S> normed = weighted_norm<S>(
            x, row, problem.weights[which], options.one_plus_weight ? 1.0 : -0.0, options.eps);
        put_rotated(rope, row / x.shape[2], normed, sinks[which].row(row));
      }
    };
    const double cost = 20 * step_cost<S> * static_cast<double>(rope.operands[0].in.shape[3]);
    parallel_for(q_rows + row_count(rope.operands[1].in), cost, context, work);
  });
}

}  // namespace lastbit::oracle
