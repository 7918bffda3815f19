#include "lastbit/gdn.hpp"

#include <array>
#include <span>

#include "kernels/cpu/gdn/gdn.hpp"
#include "kernels/cuda/gdn/gdn.hpp"
#include "src/common/on_gpu.hpp"
#include "src/gdn/arguments.hpp"
#include "src/gdn/profiles.hpp"

namespace lastbit {
namespace {

/// Refuses what this rule or profile has no code for.
void require_served(Rule rule, const GdnInputs& in, const ProfileRow& profile) {
  const bool eager = profile.pipeline == run_eager_pipeline;
  const auto refuse_profile = [&](std::string_view feature) {
    fail("profile: got ", profile.info.name, ", wanted ", name_of(Profile::hf_5_17_hopper), " or ",
         name_of(Profile::invariant_1), " for ", feature);
  };
  if (has_channel_gates(in)) {
    if (!eager || profile.plan.norm_in_input_dtype) refuse_profile("a gate for each channel");
    if (rule == Rule::chunked && in.q.device != cpu_device) {
      fail("g: got a gate for each channel, for which the chunked rule has no GPU kernel, wanted ",
           "the recurrent rule or arrays on the CPU");
    }
  }
  if (stores_each_token(in)) {
    if (!eager) refuse_profile("a state after each token");
    if (rule == Rule::chunked) {
      fail("state_indices: got shape ", shape_of(in.state_indices),
           ", wanted one axis with the chunked rule, which has no state after each token");
    }
  }
  if (in.pool.dtype != DType::float32 && !eager) refuse_profile("a 16-bit pool");
}

/// A rule, and the sequences that it takes.
struct Pass {
  Rule rule;
  Lengths lengths = Lengths::all;
};
using Passes = std::span<const Pass>;

constexpr std::array prefill{Pass{Rule::chunked}};
constexpr std::array decode{Pass{Rule::recurrent}};
/// Packed lengths may live on the GPU, so each rule picks out its own sequences.
constexpr std::array mixed{Pass{Rule::chunked, Lengths::all_but_one},
                           Pass{Rule::recurrent, Lengths::only_one}};

Passes passes_as_hf(const GdnInputs& inputs) {
  if (stores_each_token(inputs)) return decode;
  if (!inputs.initial_state.given()) return prefill;
  if (inputs.cu_seqlens.given()) return mixed;
  return inputs.q.shape[1] == 1 ? decode : prefill;
}

Parity parity_of(Passes passes, const GdnInputs& inputs, const GdnOptions& options,
                 const GdnSizes& sizes) {
  for (const Pass& pass : passes) {
    const Parity parity = envelope(pass.rule, inputs, options, sizes);
    if (!parity.promised()) return parity;
  }
  return {};
}

/// A context that calls `allocate` once, and gives later passes the same memory. They follow on one
/// stream, and the first pass needs the most.
Context allocating_once(const Context& context) {
  if (!context.allocate) return context;
  Context once = context;
  once.allocate = [&context, memory = static_cast<void*>(nullptr),
                   size = std::size_t{0}](std::size_t bytes) mutable {
    if (memory == nullptr) {
      memory = context.allocate(bytes);
      size = bytes;
    }
    if (bytes > size)
      throw std::logic_error("a later pass needs more scratch memory than the first");
    return memory;
  };
  return once;
}

Parity run(Passes passes, const GdnInputs& inputs, const GdnOutputs& outputs,
           const GdnOptions& options, const Context& context) {
  Call call(context);
  GdnProblem problem =
      gdn_problem(inputs, outputs, options, Floats::up_to_32, Gates::of_heads_or_channels);
  require_dtype({"out", outputs.out}, inputs.q.dtype, "q's dtype");
  require_dtype({"final_state", outputs.final_state}, inputs.pool.dtype,
                "states are kept in FP32 unless a pool's dtype is declared");
  const Parity parity = parity_of(passes, inputs, options, problem.sizes);
  const ProfileRow& profile = row_of(options.profile);
  if (inputs.q.device != cpu_device && !profile.info.on_gpu) {
    fail("profile: got ", profile.info.name,
         ", which has no GPU kernel, wanted arrays on the CPU for it");
  }
  for (const Pass& pass : passes) require_served(pass.rule, inputs, profile);
  protect_outputs(call, problem);
  const Context shared = passes.size() > 1 ? allocating_once(context) : Context{};
  for (const Pass& pass : passes) {
    problem.lengths = pass.lengths;
    profile.pipeline(pass.rule, problem, options, passes.size() > 1 ? shared : context);
  }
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
  return envelope(rule, inputs, options,
                  check_gdn_inputs(inputs, options, Floats::up_to_32, Gates::of_heads_or_channels));
}

Parity gated_delta_rule_parity(const GdnInputs& inputs, const GdnOptions& options) {
  return parity_of(
      passes_as_hf(inputs), inputs, options,
      check_gdn_inputs(inputs, options, Floats::up_to_32, Gates::of_heads_or_channels));
}

Parity chunk_gated_delta_rule(const GdnInputs& inputs, const GdnOutputs& outputs,
                              const GdnOptions& options, const Context& context) {
  return run(prefill, inputs, outputs, options, context);
}

Parity recurrent_gated_delta_rule(const GdnInputs& inputs, const GdnOutputs& outputs,
                                  const GdnOptions& options, const Context& context) {
  return run(decode, inputs, outputs, options, context);
}

Parity gated_delta_rule(const GdnInputs& inputs, const GdnOutputs& outputs,
                        const GdnOptions& options, const Context& context) {
  return run(passes_as_hf(inputs), inputs, outputs, options, context);
}

}  // namespace lastbit
