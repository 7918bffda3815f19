#include "lastbit/gdn.hpp"

#include "kernels/cpu/gdn/gdn.hpp"
#include "kernels/cuda/gdn/gdn.hpp"
#include "src/common/on_gpu.hpp"
#include "src/gdn/arguments.hpp"
#include "src/gdn/profiles.hpp"

namespace lastbit {
namespace {

Parity run(Rule rule, const GdnInputs& inputs, const GdnOutputs& outputs, const GdnOptions& options,
           const Context& context, Lengths lengths = Lengths::all) {
  GdnProblem problem = gdn_problem(inputs, outputs, options, Floats::up_to_32);
  problem.lengths = lengths;
  require_dtype({"out", outputs.out}, inputs.q.dtype, "q's dtype");
  require_dtype({"final_state", outputs.final_state}, DType::float32, "states are kept in FP32");
  const Parity parity = envelope(rule, inputs, options, problem.sizes);
  const ProfileRow& profile = row_of(options.profile);
  if (inputs.q.device != cpu_device && !profile.info.on_gpu) {
    fail("profile: got ", profile.info.name,
         ", which has no GPU kernel, wanted arrays on the CPU for it");
  }
  profile.pipeline(rule, problem, options, context);
  return parity;
}

}  // namespace

void run_eager_pipeline(Rule rule, const GdnProblem& problem, const GdnOptions& options,
                        const Context& context) {
  const arith::GdnPlan plan = plan_for(options, problem, followed_chunk_size(options.chunk_size));
  if (problem.in.q.device != cpu_device) {
    on_gpu([&](auto) {
      (rule == Rule::chunked ? cuda::chunked_gdn : cuda::recurrent_gdn)(problem, plan, context);
    });
  } else if (rule == Rule::chunked) {
    cpu::chunked_gdn(problem, plan, {}, {}, context);
  } else {
    cpu::recurrent_gdn(problem, plan, simulate::Format::float32, context);
  }
}

Parity gdn_parity(Rule rule, const GdnInputs& inputs, const GdnOptions& options) {
  require_enum("rule", rule);
  return envelope(rule, inputs, options, check_gdn_inputs(inputs, options, Floats::up_to_32));
}

Parity chunk_gated_delta_rule(const GdnInputs& inputs, const GdnOutputs& outputs,
                              const GdnOptions& options, const Context& context) {
  return run(Rule::chunked, inputs, outputs, options, context);
}

Parity recurrent_gated_delta_rule(const GdnInputs& inputs, const GdnOutputs& outputs,
                                  const GdnOptions& options, const Context& context) {
  return run(Rule::recurrent, inputs, outputs, options, context);
}

Parity gated_delta_rule(const GdnInputs& inputs, const GdnOutputs& outputs,
                        const GdnOptions& options, const Context& context) {
  const bool cached = inputs.initial_state.given();
  if (!cached || !inputs.cu_seqlens.given()) {
    const bool decode = cached && inputs.q.shape[1] == 1;
    return run(decode ? Rule::recurrent : Rule::chunked, inputs, outputs, options, context);
  }
  // Packed lengths may live on the GPU, so each rule picks out its own sequences.
  const Parity prefill =
      run(Rule::chunked, inputs, outputs, options, context, Lengths::all_but_one);
  const Parity decode = run(Rule::recurrent, inputs, outputs, options, context, Lengths::only_one);
  return prefill.promised() ? decode : prefill;
}

}  // namespace lastbit
