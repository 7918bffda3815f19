#include "oracle/rope/rope.hpp"
#include "src/common/oracle_checks.hpp"
#include "src/rope/arguments.hpp"

namespace lastbit::oracle {
namespace {

void run_rope(const RopeInputs& in, const RopeOutputs& out, const RopeRecipe& recipe, bool backward,
              const Request<RopeOutputs>& request, const Context& context) {
  Call call(context);
  check_precision(request.precision);
  require_cpu({{"q", in.q}});
  RopeProblem problem = rope_problem(in, out, recipe, backward, Floats::up_to_64);
  const auto& [q_error, k_error] = request.errors;
  const Arguments others{{"q", in.q}, {"k", in.k}, {"q's output", out.q}, {"k's output", out.k}};
  check_estimate(q_error, out.q, others);
  check_estimate(k_error, out.k, others);
  // The same checks put the estimates' axes in the problem's order.
  const RopeProblem estimates =
      rope_problem(in, {q_error.given() ? q_error : out.q, k_error.given() ? k_error : out.k},
                   recipe, backward, Floats::up_to_64);
  call.protect({q_error, k_error});
  for (auto& [x, y] : problem.operands) x = call.protect_update(x, y);
  evaluate_rope(problem,
                {q_error.given() ? estimates.operands[0].out : View{},
                 k_error.given() ? estimates.operands[1].out : View{}},
                request.precision, context);
}

}  // namespace

void rope(const RopeInputs& inputs, const RopeOutputs& outputs, const RopeRecipe& recipe,
          const Request<RopeOutputs>& request, const Context& context) {
  run_rope(inputs, outputs, recipe, false, request, context);
}

void rope_backward(const RopeInputs& grads, const RopeOutputs& outputs, const RopeRecipe& recipe,
                   const Request<RopeOutputs>& request, const Context& context) {
  run_rope(grads, outputs, recipe, true, request, context);
}

}  // namespace lastbit::oracle
