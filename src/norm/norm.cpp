#include "lastbit/norm.hpp"

#include "kernels/cpu/norm/norm.hpp"
#include "kernels/cuda/norm/norm.hpp"
#include "src/common/call.hpp"
#include "src/common/layouts.hpp"
#include "src/common/on_gpu.hpp"
#include "src/gdn/profiles.hpp"
#include "src/norm/arguments.hpp"
#include "src/norm/plan.hpp"

namespace lastbit {
namespace {

std::string_view norm_gap(const View& x, Profile profile) {
  if (!x.given() || x.size() == 0) return {};
  if (const std::string_view gap = device_gap(x.device); !gap.empty()) return gap;
  if (row_of(profile).plan.invariant) return {};
  const Index size = x.shape[x.ndim - 1];
  if (size > 256 || (size >= 128 && size % 4 != 0)) {
    return "of norms over 128 elements or more, only multiples of 4 up to 256 are covered";
  }
  if (size > 1 && !has_last_axis_innermost(x)) {
    return "eager's norm adds in another order when the last axis is not innermost";
  }
  return {};
}

}  // namespace

Parity gated_rms_norm(const GatedNormInputs& inputs, const View& out,
                      const GatedNormOptions& options, const Context& context) {
  Call call(context);
  const GatedNormProblem problem = gated_norm_problem(inputs, out, options, Floats::up_to_32);
  require_dtype({"out", out}, inputs.x.dtype, "x's dtype");
  const arith::NormPlan plan = norm_plan(problem.in.x, inputs.weight, options);
  call.protect_update(inputs.x, out);
  if (inputs.x.device == cpu_device) {
    cpu::gated_rms_norm(problem, plan, context);
  } else {
    on_gpu([&](auto) { cuda::gated_rms_norm(problem, plan, context); });
  }
  return {norm_gap(inputs.x, options.profile)};
}

Parity norm_rope(const NormRopeInputs& inputs, const RopeOutputs& outputs,
                 const NormRopeOptions& options, const Context& context) {
  Call call(context);
  const NormRopeProblem problem = norm_rope_problem(inputs, outputs, options, Floats::up_to_32);
  const RopeInputs& in = inputs.rope;
  const Arguments others{
      {"k", in.k}, {"cos", in.cos}, {"q's output", outputs.q}, {"k's output", outputs.k}};
  for (const Argument& other : others) require_dtype(other, in.q.dtype, "q's dtype");
  if (options.rounding == NormRounding::step) {
    constexpr std::string_view why = "q's dtype, or the rounding `step` would promote the result";
    require_dtype({"q_weight", inputs.q_weight}, in.q.dtype, why);
    require_dtype({"k_weight", inputs.k_weight}, in.q.dtype, why);
  }
  std::array<arith::NormPlan, 2> plans;
  for (std::size_t which = 0; which < plans.size(); ++which) {
    plans[which] = norm_plan(problem.rope.operands[which].in, problem.weights[which], options);
    if (options.one_plus_weight) plans[which].weight_offset = 1;
  }
  for (const auto& [x, y] : problem.rope.operands) call.protect_update(x, y);
  if (in.q.device == cpu_device) {
    cpu::norm_rope(problem, plans, context);
  } else {
    on_gpu([&](auto) { cuda::norm_rope(problem, plans, context); });
  }
  const std::string_view gap = norm_gap(in.q, options.profile);
  return {gap.empty() ? norm_gap(in.k, options.profile) : gap};
}

}  // namespace lastbit
