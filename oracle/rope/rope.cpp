#include "oracle/rope/rope.hpp"
#include "oracle/scalar/evaluate.hpp"
#include "support/parallel.hpp"

namespace lastbit::oracle {
namespace {

/// x c + z s
template <class S>
void put_sum_of_products(const Sink::Row& row, Index lane, double x, double c, double z, double s) {
  using std::abs;
  if (!row.needs(lane)) return;
  const S a = S(x) * S(c);
  const S b = S(z) * S(s);
  const S sum = a + b;
  row.put(lane, sum, cancelled_bits(sum, std::max(abs(a), abs(b))));
}

template <class S>
void turn_head(const RopeProblem& problem, const View& in, Index head, Sink& sink) {
  if (!sink.needs_rows(head)) return;
  const Index size = in.shape[3];
  const Index token = head / in.shape[2];
  const Index start = problem.rotated_start(size);
  const Index in_head = in.flat_offset(head, 3);
  const auto x = [&](Index lane) { return read(in, in_head + lane * in.strides[3]); };
  const auto entry = [&](const View& table, Index i) {
    const Index row = problem.table_row(table, token / problem.tokens, token % problem.tokens);
    const double value = read(table, row + i * problem.entry_stride(table));
    return problem.recipe.round_tables ? decode(encode(value, in.dtype), in.dtype) : value;
  };
  const double direction = problem.recipe.negate_sin ? -1 : 1;

  const Sink::Row out = sink.row(head);
  for (Index i = 0; i < problem.pairs; ++i) {
    const PairIndex from = pair_lanes(problem.reads_adjacent(), i, problem.pairs);
    const PairIndex to = pair_lanes(problem.writes_adjacent(), i, problem.pairs);
    if (!out.needs(start + to.first) && !out.needs(start + to.second)) continue;
    const PairIndex at = problem.table_entries(i);
    // The map is [c1 upper; lower c2], and the gradient takes its transpose.
    double upper = -direction * entry(problem.sin, at.first);
    double lower = direction * entry(problem.sin, at.second);
    if (problem.backward) std::swap(upper, lower);
    const double first = x(start + from.first);
    const double second = x(start + from.second);
    put_sum_of_products<S>(out, start + to.first, first, entry(problem.cos, at.first), second,
                           upper);
    put_sum_of_products<S>(out, start + to.second, second, entry(problem.cos, at.second), first,
                           lower);
  }
  for (Index i = 0; i < size - 2 * problem.pairs; ++i) {
    out.put(problem.passed_start() + i, x(problem.passed_start() + i));
  }
}

}  // namespace

void evaluate_rope(const RopeProblem& problem, const std::array<View, 2>& errors, int precision,
                   const Context& context) {
  for (std::size_t which = 0; which < errors.size(); ++which) {
    const View& in = problem.operands[which].in;
    if (!in.given() || in.size() == 0) continue;
    Sink sink({problem.operands[which].out, errors[which]});
    evaluate(precision, {&sink}, [&]<class S>(const S&) {
      const double cost = (20 + 4 * step_cost<S>)*static_cast<double>(in.shape[3]);
      parallel_for(in.size() / in.shape[3], cost, context, [&](Index begin, Index end, Ticker&) {
        for (Index head = begin; head < end; ++head) turn_head<S>(problem, in, head, sink);
      });
    });
  }
}

}  // namespace lastbit::oracle
