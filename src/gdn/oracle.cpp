#include "oracle/gdn/gdn.hpp"
#include "src/common/oracle_checks.hpp"
#include "src/gdn/arguments.hpp"

namespace lastbit::oracle {
namespace {

GdnSizes check_gdn(const GdnInputs& inputs, const GdnOptions& options,
                   Gates gates = Gates::of_heads) {
  require_cpu({{"q", inputs.q}});
  if (inputs.state_indices.given()) {
    fail("state_indices: got an array, wanted none: an oracle takes the states themselves");
  }
  return check_gdn_inputs(inputs, options, Floats::up_to_64, gates);
}

}  // namespace

void gated_delta_rule(const GdnInputs& in, const GdnOutputs& out, const GdnOptions& options,
                      const Request<GdnOutputs>& request, const Context& context) {
  Call call(context);
  check_precision(request.precision);
  check_gdn(in, options, Gates::of_heads_or_channels);
  GdnProblem problem = gdn_problem(in, out, options, Floats::up_to_64, Gates::of_heads_or_channels);
  const Arguments others{{"q", in.q},       {"k", in.k},
                         {"v", in.v},       {"g", in.g},
                         {"beta", in.beta}, {"initial_state", in.initial_state},
                         {"out", out.out},  {"final_state", out.final_state}};
  check_estimate(request.errors.out, out.out, others);
  check_estimate(request.errors.final_state, out.final_state, others);
  call.protect({out.out, request.errors.out, request.errors.final_state});
  problem.in.initial_state = call.protect_update(in.initial_state, out.final_state);
  evaluate_gdn(problem, options.scale, request, context);
}

void gated_delta_rule_backward(const GdnInputs& in, const GdnOutputs& upstream,
                               const GdnGradients& gradients, const GdnOptions& options,
                               const Request<GdnGradients>& request, const Context& context) {
  Call call(context);
  check_precision(request.precision);
  const GdnSizes sizes = check_gdn(in, options);
  const std::array state{sizes.sequences, sizes.value_heads, sizes.key_size, sizes.value_size};
  require_given({{"grad_out", upstream.out}});
  check_like({"grad_out", upstream.out}, shape_of(in.v), "v's shape");
  check_like({"grad_final_state", upstream.final_state}, {state}, "N, Hv, K, V");

  const Arguments inputs{{"q", in.q},
                         {"k", in.k},
                         {"v", in.v},
                         {"g", in.g},
                         {"beta", in.beta},
                         {"initial_state", in.initial_state},
                         {"cu_seqlens", in.cu_seqlens},
                         {"grad_out", upstream.out},
                         {"grad_final_state", upstream.final_state}};
  const Arguments outputs{
      {"q's gradient", gradients.q},       {"k's gradient", gradients.k},
      {"v's gradient", gradients.v},       {"g's gradient", gradients.g},
      {"beta's gradient", gradients.beta}, {"initial_state's gradient", gradients.initial_state}};
  const GdnGradients& errors = request.errors;
  const std::array estimates{&errors.q, &errors.k,    &errors.v,
                             &errors.g, &errors.beta, &errors.initial_state};
  for (std::size_t i = 0; i < estimates.size(); ++i) {
    const Argument& gradient = outputs.begin()[i];
    const bool of_state = i + 1 == estimates.size();
    check_like(gradient, of_state ? Shape{state} : shape_of(inputs.begin()[i].view),
               "its input's shape");
    check_estimate(*estimates[i], gradient.view, inputs);
  }
  require_disjoint(outputs, inputs);
  for (std::size_t i = 0; i < estimates.size(); ++i)
    call.protect({outputs.begin()[i].view, *estimates[i]});
  evaluate_gdn_backward({in, upstream, sizes, options.l2norm}, options.scale, gradients, request,
                        context);
}

void gated_delta_rule_stages(const GdnInputs& inputs, const simulate::Stages& stages,
                             const GdnOptions& options, const Context& context) {
  Call call(context);
  const GdnProblem problem{inputs, {}, check_gdn(inputs, options), options.l2norm};
  const Index chunks = simulate::chunk_count(inputs, options.chunk_size);
  check_stages(stages, problem, chunks, options.chunk_size, Floats::up_to_64);
  protect_stages(call, stages);
  evaluate_gdn_stages(problem, options.scale, options.chunk_size, stages, context);
}

}  // namespace lastbit::oracle
