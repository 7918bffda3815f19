#include "oracle/inverse/inverse.hpp"
#include "src/common/oracle_checks.hpp"
#include "src/inverse/arguments.hpp"

namespace lastbit::oracle {

void tri_inverse(const View& l, const View& out, const Request<View>& request,
                 const Context& context) {
  Call call(context);
  const Index count = check_matrices({"l", l}, max_matrix_size, Floats::up_to_64);
  check_output(out, shape_of(l), request, {{"l", l}});
  call.protect({out, request.errors});
  evaluate_solve(l, {}, count, {out, request.errors}, request.precision, context);
}

void tri_solve(const View& l, const View& b, const View& out, const Request<View>& request,
               const Context& context) {
  Call call(context);
  const Index count = check_matrices({"l", l}, max_matrix_size, Floats::up_to_64);
  require_given({{"b", b}});
  require_ndim({"b", b}, l.ndim, "[..., n, m] with as many axes as l");
  View wanted = l;
  wanted.shape[l.ndim - 1] = b.shape[l.ndim - 1];
  check_like({"b", b}, shape_of(wanted), "l's leading axes, n, m");
  check_output(out, shape_of(b), request, {{"l", l}, {"b", b}});
  call.protect({out, request.errors});
  evaluate_solve(l, b, count, {out, request.errors}, request.precision, context);
}

void condition_number(const View& l, const View& out, const Request<View>& request,
                      const Context& context) {
  Call call(context);
  check_matrices({"l", l}, max_matrix_size, Floats::up_to_64);
  check_output(out, {shape_of(l).sizes.first(l.ndim - 2)}, request, {{"l", l}});
  call.protect({out, request.errors});
  evaluate_condition(l, {out, request.errors}, request.precision, context);
}

}  // namespace lastbit::oracle
