// Solves, inverses and condition numbers of A = I + the strictly lower part of l.
#include "oracle/inverse/inverse.hpp"
#include "oracle/scalar/evaluate.hpp"
#include "oracle/scalar/linear_algebra.hpp"
#include "support/parallel.hpp"

namespace lastbit::oracle {
namespace {

/// Calls `use(m, l, x)` with each matrix's number, l and solution. Without `b` it solves for I.
template <class S, class Use>
void for_each_solution(const View& l, const View& b, Index count, const Context& context,
                       const Use& use) {
  const Index n = l.shape[l.ndim - 1];
  const double cost = step_cost<S> * static_cast<double>(n * n * (n + 20));
  parallel_for(count, cost, context, [&](Index begin, Index end, Ticker& ticker) {
    for (Index m = begin; m < end; ++m) {
      const Matrix<S> lower = read_matrix<S>(l, l.flat_offset(m, l.ndim - 2));
      Matrix<S> x = b.given() ? read_matrix<S>(b, b.flat_offset(m, b.ndim - 2))
                              : Matrix<S>(Matrix<S>::Identity(n, n));
      substitute_forward(lower, x, [&] { ticker.advance(1 / static_cast<double>(n)); });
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
  evaluate(precision, {&sink}, [&]<class S>(const S&) {
    for_each_solution<S>(l, b, count, context, [&](Index m, const Matrix<S>&, const Matrix<S>& x) {
      for (Index i = 0; i < x.rows(); ++i) sink.row(m * x.rows() + i).put_all(x.row(i));
    });
  });
}

void evaluate_condition(const View& l, const Target& out, int precision, const Context& context) {
  Sink sink(out);
  evaluate(precision, {&sink}, [&]<class S>(const S&) {
    for_each_solution<S>(l, {}, out.value.size(), context,
                         [&](Index m, const Matrix<S>& lower, const Matrix<S>& inverse) {
                           sink.put(m, S(unit_lower_norm(lower) * unit_lower_norm(inverse)));
                         });
  });
}

}  // namespace lastbit::oracle
