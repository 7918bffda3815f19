#include "lastbit/oracle.hpp"

#include "src/common/arguments.hpp"
#include "src/common/oracle_checks.hpp"

namespace lastbit::oracle {
namespace {

constexpr Floats any_float = Floats::up_to_64;

void run_rope(const RopeInputs& in, const RopeOutputs& out, const RopeRecipe& recipe, bool backward,
              const Request<RopeOutputs>& request, const Context& context) {
  check_precision(request.precision);
  require_cpu({{"q", in.q}});
  const RopeProblem problem = rope_problem(in, out, recipe, backward, any_float);
  const auto& [q_error, k_error] = request.errors;
  const Arguments others{{"q", in.q}, {"k", in.k}, {"q's output", out.q}, {"k's output", out.k}};
  check_estimate(q_error, out.q, others);
  check_estimate(k_error, out.k, others);
  // The same checks put the estimates' axes in the problem's order.
  const RopeProblem estimates =
      rope_problem(in, {q_error.given() ? q_error : out.q, k_error.given() ? k_error : out.k},
                   recipe, backward, any_float);
  evaluate_rope(problem,
                {q_error.given() ? estimates.operands[0].out : View{},
                 k_error.given() ? estimates.operands[1].out : View{}},
                request.precision, context);
}

GdnSizes check_gdn(const GdnInputs& inputs, const GdnOptions& options) {
  require_cpu({{"q", inputs.q}});
  if (inputs.state_indices.given()) {
    fail("state_indices: got an array, wanted none: an oracle takes the states themselves");
  }
  return check_gdn_inputs(inputs, options, any_float);
}

/// An optional CPU float array of the given shape.
void check_like(const Argument& argument, Shape shape, std::string_view whose) {
  require_well_formed({argument});
  require_floats({argument}, any_float);
  require_cpu({argument});
  require_shape(argument, shape, whose);
}

void check_output(const View& out, Shape shape, const Request<View>& request, Arguments inputs) {
  check_precision(request.precision);
  require_cpu(inputs);
  require_given({{"out", out}});
  check_like({"out", out}, shape, "the result's shape");
  require_disjoint({{"out", out}}, inputs);
  check_estimate(request.errors, out, inputs);
  require_disjoint({{"the error estimate", request.errors}}, {{"out", out}});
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

void gated_delta_rule(const GdnInputs& in, const GdnOutputs& out, const GdnOptions& options,
                      const Request<GdnOutputs>& request, const Context& context) {
  check_precision(request.precision);
  check_gdn(in, options);
  const GdnProblem problem = gdn_problem(in, out, options, any_float);
  const Arguments others{{"q", in.q},       {"k", in.k},
                         {"v", in.v},       {"g", in.g},
                         {"beta", in.beta}, {"initial_state", in.initial_state},
                         {"out", out.out},  {"final_state", out.final_state}};
  check_estimate(request.errors.out, out.out, others);
  check_estimate(request.errors.final_state, out.final_state, others);
  evaluate_gdn(problem, options.scale, request, context);
}

void gated_delta_rule_backward(const GdnInputs& in, const GdnOutputs& upstream,
                               const GdnGradients& gradients, const GdnOptions& options,
                               const Request<GdnGradients>& request, const Context& context) {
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
  evaluate_gdn_backward({in, upstream, sizes, options.l2norm}, options.scale, gradients, request,
                        context);
}

void gated_delta_rule_stages(const GdnInputs& inputs, const simulate::Stages& stages,
                             const GdnOptions& options, const Context& context) {
  const GdnProblem problem{inputs, {}, check_gdn(inputs, options), options.l2norm};
  const Index chunks = simulate::chunk_count(inputs, options.chunk_size);
  check_stages(stages, problem, chunks, options.chunk_size, any_float);
  evaluate_gdn_stages(problem, options.scale, options.chunk_size, stages, context);
}

void tri_inverse(const View& l, const View& out, const Request<View>& request,
                 const Context& context) {
  const Index count = check_matrices({"l", l}, max_matrix_size, any_float);
  check_output(out, shape_of(l), request, {{"l", l}});
  evaluate_solve(l, {}, count, {out, request.errors}, request.precision, context);
}

void tri_solve(const View& l, const View& b, const View& out, const Request<View>& request,
               const Context& context) {
  const Index count = check_matrices({"l", l}, max_matrix_size, any_float);
  require_given({{"b", b}});
  require_ndim({"b", b}, l.ndim, "[..., n, m] with as many axes as l");
  View wanted = l;
  wanted.shape[l.ndim - 1] = b.shape[l.ndim - 1];
  check_like({"b", b}, shape_of(wanted), "l's leading axes, n, m");
  check_output(out, shape_of(b), request, {{"l", l}, {"b", b}});
  evaluate_solve(l, b, count, {out, request.errors}, request.precision, context);
}

void condition_number(const View& l, const View& out, const Request<View>& request,
                      const Context& context) {
  check_matrices({"l", l}, max_matrix_size, any_float);
  check_output(out, {shape_of(l).sizes.first(l.ndim - 2)}, request, {{"l", l}});
  evaluate_condition(l, {out, request.errors}, request.precision, context);
}

void causal_conv1d(const ConvInputs& in, const View& out, const Request<View>& request,
                   const Context& context) {
  conv_problem(in, {out}, any_float);
  check_output(out, shape_of(in.x), request,
               {{"x", in.x}, {"weight", in.weight}, {"bias", in.bias}, {"state", in.state}});
  evaluate_conv(in, {out, request.errors}, request.precision, context);
}

}  // namespace lastbit::oracle
