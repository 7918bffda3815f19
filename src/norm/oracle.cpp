#include "oracle/norm/norm.hpp"
#include "src/common/call.hpp"
#include "src/common/oracle_checks.hpp"
#include "src/norm/arguments.hpp"

namespace lastbit::oracle {

void gated_rms_norm(const GatedNormInputs& in, const View& out, const GatedNormOptions& options,
                    const Request<View>& request, const Context& context) {
  Call call(context);
  const GatedNormProblem problem = gated_norm_problem(in, out, options, Floats::up_to_64);
  check_output(out, shape_of(in.x), request,
               {{"x", in.x}, {"gate", in.gate}, {"weight", in.weight}});
  call.protect({out, request.errors});
  evaluate_gated_norm(problem, options.eps, {out, request.errors}, request.precision, context);
}

void norm_rope(const NormRopeInputs& in, const RopeOutputs& out, const NormRopeOptions& options,
               const Request<RopeOutputs>& request, const Context& context) {
  Call call(context);
  const auto problem_for = [&](const RopeOutputs& outputs) {
    return norm_rope_problem(in, outputs, options, Floats::up_to_64);
  };
  const NormRopeProblem problem = problem_for(out);
  const Arguments inputs{{"q", in.rope.q}, {"k", in.rope.k}};
  const auto& [q_error, k_error] = request.errors;
  check_output(out.q, shape_of(in.rope.q), {request.precision, q_error}, inputs);
  if (out.k.given()) check_output(out.k, shape_of(in.rope.k), {request.precision, k_error}, inputs);
  // An estimate gets its axes in the problem's order by standing in for its output.
  std::array<View, 2> errors;
  if (q_error.given()) errors[0] = problem_for({q_error, out.k}).rope.operands[0].out;
  if (k_error.given()) errors[1] = problem_for({out.q, k_error}).rope.operands[1].out;
  call.protect({out.q, out.k, q_error, k_error});
  evaluate_norm_rope(problem, options, errors, request.precision, context);
}

}  // namespace lastbit::oracle
