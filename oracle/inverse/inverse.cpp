// Solves, inverses and condition numbers of A = I + the strictly lower part of l.
#include "oracle/inverse/inverse.hpp"
#include "oracle/scalar/evaluate.hpp"
#include "oracle/scalar/linear_algebra.hpp"
#include "support/parallel.hpp"

namespace lastbit::oracle {
namespace {

constexpr double tick_cost = 1e5;  // ns of work between two looks at the clock

/// Calls `use(m, l, x)` with each matrix's number, l and solution. Without `b` it solves for I.
/// It passes over a matrix unless `needed(m)`.
template <class S, class Needed, class Use>
void for_each_solution(const View& l, const View& b, Index count, const Context& context,
                       const Needed& needed, const Use& use) {
  const Index n = l.shape[l.ndim - 1];
  const double cost = step_cost<S> * static_cast<double>(n * n * (n + 20));
  parallel_for(count, cost, context, [&](Index begin, Index end, Ticker& ticker) {
    for (Index m = begin; m < end; ++m) {
      if (!needed(m)) continue;
      const Matrix<S> lower = read_matrix<S>(l, l.flat_offset(m, l.ndim - 2));
      Matrix<S> x = b.given() ? read_matrix<S>(b, b.flat_offset(m, b.ndim - 2))
                              : Matrix<S>(Matrix<S>::Identity(n, n));
      const auto terms_per_tick =
          static_cast<Index>(1 + tick_cost / step_cost<S> / static_cast<double>(x.cols() + 1));
      Index terms = 0;
      substitute_forward(lower, x, [&] {
        if (++terms % terms_per_tick == 0)
          ticker.advance(static_cast<double>(2 * terms_per_tick) / static_cast<double>(n * n));
      });
      use(m, lower, x);
    }
  });
}

/// The infinity norm of I + the strictly lower part of m. A NaN stays.
template <class S>
S unit_lower_norm(const Matrix<S>& m) {
  using std::abs, std::isnan;
  S norm = 1;
  for (Index i = 0; i < m.rows(); ++i) {
    S sum = 1;
    for (Index j = 0; j < i; ++j) sum += abs(m(i, j));
    if (isnan(sum) || sum > norm) norm = sum;
  }
  return norm;
}

}  // namespace

void evaluate_solve(const View& l, const View& b, Index count, const Target& out, int precision,
                    const Context& context) {
  Sink sink(out);
  const Index n = l.shape[l.ndim - 1];
  const auto needed = [&](Index m) { return sink.needs_rows(m * n, n); };
  evaluate(precision, {&sink}, [&]<class S>(const S&) {
    for_each_solution<S>(l, b, count, context, needed,
                         [&](Index m, const Matrix<S>&, const Matrix<S>& x) {
                           for (Index i = 0; i < x.rows(); ++i)
                             sink.row(m * x.rows() + i).put_all(x.row(i));
                         });
  });
}

void evaluate_condition(const View& l, const Target& out, int precision, const Context& context) {
  Sink sink(out);
  evaluate(precision, {&sink}, [&]<class S>(const S&) {
    for_each_solution<S>(
        l, {}, out.value.size(), context, [&](Index m) { return sink.needs(m); },
        [&](Index m, const Matrix<S>& lower, const Matrix<S>& inverse) {
          sink.put(m, S(unit_lower_norm(lower) * unit_lower_norm(inverse)));
        });
  });
}

}  // namespace lastbit::oracle
