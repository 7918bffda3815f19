#include "lastbit/simulate.hpp"
#include "kernels/cpu/gdn/gdn.hpp"
#include "src/gdn/arguments.hpp"
#include "src/gdn/profiles.hpp"

namespace lastbit::simulate {
namespace {

void check_precisions(const Precisions& precisions) {
  require_enum("state", precisions.state);
  require_enum("operands", precisions.operands);
  require_enum("accumulate", precisions.accumulate);
  require_enum("inverse", precisions.inverse);
  require_enum("method", precisions.method);
  require_enum("product", precisions.product);
  if (precisions.product != Product::tensor_core) return;
  if (precisions.operands == Format::float32) {
    fail("operands: got float32, wanted tf32, float16 or bfloat16 for a tensor core");
  }
  if (precisions.accumulate != Format::float32) {
    fail("accumulate: got a narrow format, wanted float32 for a tensor core");
  }
}

bool changes_anything(const Precisions& p) {
  const auto narrow = [](Format format) { return format != Format::float32; };
  return narrow(p.state) || narrow(p.operands) || narrow(p.accumulate) || narrow(p.inverse) ||
         p.method != Inverse::solve;
}

}  // namespace

std::int64_t chunk_count(const GdnInputs& inputs, std::int64_t chunk_size) {
  require_cpu({{"q", inputs.q}});
  const GdnProblem problem{inputs,
                           {},
                           check_gdn_inputs(inputs, {.chunk_size = chunk_size}, Floats::up_to_64,
                                            Gates::of_heads_or_channels)};
  if (chunk_size > max_chunk_size) {
    fail("chunk_size: got ", chunk_size, ", wanted at most ", max_chunk_size);
  }
  Index chunks = 0;
  for (Index n = 0; n < problem.sizes.sequences; ++n) {
    chunks += ceil_div(problem.sequence(n).length, chunk_size);
  }
  return chunks;
}

void gated_delta_rule(Rule rule, const GdnInputs& inputs, const GdnOutputs& outputs,
                      const GdnOptions& options, const Precisions& precisions, const Stages& stages,
                      const Context& context) {
  Call call(context);
  require_enum("rule", rule);
  check_precisions(precisions);
  const Index chunks = chunk_count(inputs, options.chunk_size);
  const GdnProblem problem =
      gdn_problem(inputs, outputs, options, Floats::up_to_32,
                  any_stage_given(stages) ? Gates::of_heads : Gates::of_heads_or_channels);
  if (stores_each_token(inputs)) fail("state_indices: got two axes, wanted one to simulate");
  Pipeline* const pipeline = row_of(options.profile).pipeline;
  if (pipeline != run_eager_pipeline && (changes_anything(precisions) || any_stage_given(stages))) {
    fail("profile: got ", name_of(options.profile),
         ", which has a pipeline of its own, wanted one of eager's for a plan or for stages");
  }
  if (rule == Rule::recurrent && any_stage_given(stages)) {
    fail("stages: got arrays, wanted none with the recurrent rule, which has no stages");
  }
  check_stages(stages, problem, chunks, options.chunk_size, Floats::up_to_32);
  protect_outputs(call, problem);
  protect_stages(call, stages);
  if (pipeline != run_eager_pipeline) return pipeline(rule, problem, options, context);
  const arith::GdnPlan plan = plan_for(options, problem, options.chunk_size);
  if (rule == Rule::chunked) return cpu::chunked_gdn(problem, plan, precisions, stages, context);
  cpu::recurrent_gdn(problem, plan, precisions.state, context);
}

}  // namespace lastbit::simulate
